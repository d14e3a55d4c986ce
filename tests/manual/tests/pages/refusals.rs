//! Each `compile_fail` block fails with the error that it names. Stable rustdoc accepts any error.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::blocks::{Block, blocks, files};

const REFUSED: &str = "tests/manual/refused.md";

/// The build of `rankwire` beside this program.
///
/// Cargo keeps one for each set of features. Ours is up to date, and so is any that is newer.
fn library() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    let built = program.parent().unwrap().read_dir().unwrap().map(Result::unwrap);
    let builds = built.filter(|file| {
        let name = file.file_name().into_string().unwrap();
        name.starts_with("librankwire-") && name.ends_with(".rlib")
    });
    let newest = builds.max_by_key(|file| file.metadata().unwrap().modified().unwrap());
    newest.expect("cargo has built rankwire for this test").path()
}

/// What the compiler says of a function's body, one error to a line.
fn errors(library: &Path, body: &str) -> String {
    let mut rustc = Command::new("rustc")
        .args(["-", "--edition=2024", "--emit=metadata=-", "--error-format=short", "-Awarnings"])
        .arg(format!("--extern=rankwire={}", library.display()))
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .current_dir(env!("CARGO_TARGET_TMPDIR"))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .expect("rustc is on the PATH");
    write!(rustc.stdin.take().unwrap(), "fn main() {{\n{body}}}").unwrap();
    String::from_utf8(rustc.wait_with_output().unwrap().stderr).unwrap()
}

/// The codes in the compiler's errors. One that has no code stands for itself.
fn codes(errors: &str) -> BTreeSet<&str> {
    let lines = errors.lines().filter(|line| line.contains("error:") || line.contains("error["));
    let lines = lines.filter(|line| !line.starts_with("error: aborting"));
    lines.map(|line| line.split_once("error[").map_or(line, |(_, rest)| &rest[..5])).collect()
}

#[test]
fn each_refused_program_gets_the_error_that_it_names() {
    let documented = files("", ".rs").into_iter().flat_map(|path| blocks(&path));
    let documented: Vec<_> = documented.filter(|it| it.label.contains("compile_fail")).collect();
    assert!(!documented.is_empty(), "no doc comment was found");

    let (library, mut wrong) = (library(), String::new());
    for Block { place, label, code } in blocks(REFUSED).into_iter().chain(documented) {
        let wanted: BTreeSet<_> = label.split(',').filter(|it| it.starts_with('E')).collect();
        assert_eq!(label.contains("compile_fail"), !wanted.is_empty(), "{place}: name its error");
        let errors = errors(&library, &code);
        if codes(&errors) != wanted {
            wrong += &format!("{place}: wanted {wanted:?}, got {:?}\n{errors}\n", codes(&errors));
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}
