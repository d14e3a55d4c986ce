//! `cg` solves the system in a file, however that was saved, or says what is wrong with it.

use crate::rig::Folder;
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    any_number_of_ranks_finds_the_known_solution,
    files_as_people_save_them_are_read_alike,
    unfit_files_are_refused_with_the_cause,
    cuda_finds_the_known_solution,
];

const BANNER: &str = "%%MatrixMarket matrix coordinate real symmetric\n";

/// Second differences, whose solution is a parabola.
fn chain(size: usize) -> String {
    let diagonal = (1..=size).map(|row| format!("{row} {row} 2.0\n"));
    let entries: String =
        diagonal.chain((2..=size).map(|row| format!("{row} {} -1.0\n", row - 1))).collect();
    format!("{BANNER}{size} {size} {}\n{entries}", 2 * size - 1)
}

#[track_caller]
fn solves(folder: &Folder, text: &str, size: usize, ranks: usize, memory: &str) {
    folder.write("a.mtx", text);
    folder.launch(ranks, &format!("cg a.mtx -o x.mtx --memory {memory}")).succeeds();
    let written = String::from_utf8(folder.read("x.mtx")).unwrap();
    let x: Vec<f64> = written.lines().skip(2).map(|line| line.parse().unwrap()).collect();
    assert_eq!(x.len(), size);
    for (found, row) in x.into_iter().zip(1..) {
        let exact = (row * (size + 1 - row)) as f64 / 2.0;
        assert!((found / exact - 1.0).abs() < 1e-6, "row {row} is {found}, not {exact}");
    }
}

fn any_number_of_ranks_finds_the_known_solution(folder: &Folder) {
    for (size, ranks) in [(41, 1), (41, 3), (2, 4)] {
        solves(folder, &chain(size), size, ranks, "host");
    }
}

fn files_as_people_save_them_are_read_alike(folder: &Folder) {
    let clean = chain(3);
    let variants = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.to_uppercase().replace(' ', " \t").replace('\n', "\n\n% a note\n  "),
        clean.replace("real", "integer").replace(".0", "").trim_end().to_owned(),
        clean.replace("2.0", "+.2D+01").replace("2 1 -", "1 2 -"),
        clean.replace("symmetric", "general").replace("3 3 5", "3 3 8\n1 2 -1\n2 3 -.5\n2 3 -.5"),
    ];
    for text in variants {
        solves(folder, &text, 3, 1, "host");
    }
}

fn unfit_files_are_refused_with_the_cause(folder: &Folder) {
    let clean = chain(3);
    let files = [
        (String::new(), "it is empty"),
        (BANNER.into(), "ends before the line of sizes"),
        ("1,2\n3,4\n".into(), "does not start with"),
        (clean.replace("real", "pattern"), "`matrix coordinate pattern symmetric`"),
        (clean.replace("3 3 5", "3 4 5"), "not square"),
        (clean.replace("3 3 5", "3 3 4"), "announces 4 entries, but 5 follow"),
        (clean.replace("3 3 5", "99999999999 99999999999 5"), "cannot fill a diagonal"),
        (clean.replace("3 2 -", "4 2 -"), "line 7 lies outside"),
        (clean.replace("1 1 2", "0 0 2"), "line 3 should hold a row"),
        (clean.replace("2 2 2.0", "2 2 2,5"), "line 4 should hold a row"),
        (clean.replace("2 2 2.0", "2 2 nan"), "line 4 holds NaN"),
        (clean.replace("3 2 -", "1 2 -"), "line 7 mirrors"),
        (clean.replace("symmetric", "general"), "(2, 1) is -1, but (1, 2) is 0"),
        (clean.replace("2 2 2.0", "2 2 -2"), "row 2 has -2 on the diagonal"),
        (clean.replace("-1.0", "-9"), "not positive definite"),
    ];
    for (text, cause) in files {
        folder.write("a.mtx", text);
        folder.launch(2, "cg a.mtx -o x.mtx --memory host").fails_saying(cause);
    }
    folder.write("a.mtx", chain(9));
    folder.launch(2, "cg a.mtx -o x.mtx --max-iterations 2").fails_saying("raise --max-iterations");
    assert_eq!(folder.names(), ["a.mtx"]);
}

fn cuda_finds_the_known_solution(folder: &Folder) {
    solves(folder, &chain(301), 301, 3, "device");
}
