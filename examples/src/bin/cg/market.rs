//! Matrix Market files. `sprs` reads the entries; this checks what it takes on trust.

use std::collections::HashSet;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sprs::{CsMat, TriMat};

/// A line with its number.
type Line<'a> = (&'a str, usize);

/// Reads a symmetric matrix with a positive diagonal. Repeated entries are added.
pub fn read(path: &Path) -> Result<CsMat<f64>> {
    let bytes = std::fs::read(path)?;
    ensure!(!bytes.starts_with(b"\x1f\x8b"), "it is compressed; unpack it first");
    let mut text = String::from_utf8_lossy(&bytes);
    if !text.contains('\n') {
        text = text.replace('\r', "\n").into();
    }
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    let mut lines = lines.filter(|(line, _)| !line.is_empty());
    let is_one_triangle = banner(lines.next().context("it is empty")?.0)?;
    let lines: Vec<Line<'_>> = lines.filter(|(line, _)| !line.starts_with('%')).collect();
    let (&sizes, entries) = lines.split_first().context("it ends before the line of sizes")?;
    let size = size(sizes, entries.len())?;

    let (mut matrix, mut off_diagonal) = (TriMat::new((size, size)), HashSet::new());
    for ((&value, (row, column)), (_, line)) in parse(entries)?.triplet_iter().zip(entries) {
        ensure!(row.max(column) < size, "line {line} lies outside the {size} rows and columns");
        ensure!(value.is_finite(), "line {line} holds {value}, which is not a finite number");
        matrix.add_triplet(row, column, value);
        if is_one_triangle && row != column {
            ensure!(
                !off_diagonal.contains(&(column, row)),
                "line {line} mirrors an earlier one; list one triangle, or write `general` for \
                 `symmetric` in the first line"
            );
            off_diagonal.insert((row, column));
            matrix.add_triplet(column, row, value);
        }
    }
    check(matrix.to_csr())
}

/// A vector as a file.
pub fn column(values: &[f64]) -> String {
    let head = format!("%%MatrixMarket matrix array real general\n{} 1\n", values.len());
    values.iter().fold(head, |text, value| text + &format!("{value:e}\n"))
}

/// Whether the file lists only one triangle.
fn banner(line: &str) -> Result<bool> {
    let line = line.to_lowercase();
    match line.trim_start_matches('%').split_whitespace().collect::<Vec<_>>()[..] {
        [
            "matrixmarket",
            "matrix",
            "coordinate",
            "real" | "double" | "integer",
            symmetry @ ("general" | "symmetric"),
        ] => Ok(symmetry == "symmetric"),
        ["matrixmarket", ref kind @ ..] => bail!(
            "it holds a `{}`; save a sparse matrix as `matrix coordinate real`, `general` or \
             `symmetric`",
            kind.join(" ")
        ),
        _ => bail!("it does not start with `%%MatrixMarket`; save it in that format, as UTF-8"),
    }
}

fn size((text, line): Line<'_>, found: usize) -> Result<usize> {
    let numbers: Result<Vec<usize>, _> = text.split_whitespace().map(str::parse).collect();
    let Ok(&[rows, columns, entries]) = numbers.as_deref() else {
        bail!("line {line} should count the rows, columns and entries, but is {text:?}");
    };
    ensure!(rows == columns && rows > 0, "a matrix of {rows} by {columns} is empty or not square");
    ensure!(entries == found, "line {line} announces {entries} entries, but {found} follow");
    ensure!(entries >= rows, "{entries} entries cannot fill a diagonal of {rows}");
    Ok(rows)
}

/// Gives `sprs` a header of our own, since it panics on an entry outside the matrix.
fn parse(entries: &[Line<'_>]) -> Result<TriMat<f64>> {
    let (most, count) = (usize::MAX, entries.len());
    let mut text =
        format!("%%MatrixMarket matrix coordinate real general\n{most} {most} {count}\n");
    let start = text.len();
    for (entry, _) in entries {
        // Fortran writes exponents with a D.
        text.extend([&entry.replace(['d', 'D'], "e"), "\n"]);
    }
    let mut reader = Cursor::new(&text);
    sprs::io::read_matrix_market_from_bufread(&mut reader).map_err(|_| {
        let (entry, line) = entries[text[start..reader.position() as usize].lines().count() - 1];
        anyhow!(
            "line {line} should hold a row and a column, from 1, and a number, but is {entry:?}"
        )
    })
}

fn check(matrix: CsMat<f64>) -> Result<CsMat<f64>> {
    let at = |row, column| matrix.get(row, column).copied().unwrap_or(0.0);
    if let Some(row) = (0..matrix.rows()).find(|&row| at(row, row) <= 0.0) {
        bail!("it is not positive definite: row {} has {} on the diagonal", row + 1, at(row, row));
    }
    for (&value, (row, column)) in &matrix {
        // Programs that assemble a matrix round its two triangles differently.
        let (mirrored, slack) =
            (at(column, row), 1e-12 * at(row, row).sqrt() * at(column, column).sqrt());
        let (row, column) = (row + 1, column + 1);
        ensure!(
            (value - mirrored).abs() <= slack,
            "it is not symmetric: ({row}, {column}) is {value}, but ({column}, {row}) is {mirrored}"
        );
    }
    Ok(matrix)
}
