//! Finds the repository's code blocks, and sees that none in the manual goes unchecked.

use std::fs;

use crate::{in_repository, read};

/// A fenced block of Markdown, in a page or a doc comment.
pub struct Block {
    /// The file and line.
    pub place: String,
    /// What follows the opening fence, such as `rust,no_run`.
    pub label: String,
    pub code: String,
}

/// The files with an extension in a folder and below it, from the top of the repository.
pub fn files(folder: &str, extension: &str) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(in_repository(folder)).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let path = format!("{folder}{name}");
        if !entry.file_type().unwrap().is_dir() {
            found.extend(name.ends_with(extension).then_some(path));
        } else if name != "target" && !name.starts_with('.') {
            found.extend(files(&format!("{path}/"), extension));
        }
    }
    found
}

pub fn blocks(path: &str) -> Vec<Block> {
    let (mut found, mut open) = (Vec::new(), None::<Block>);
    for (line, number) in read(path).lines().zip(1..) {
        // Doc comments, quotations and lists put these in front of a block.
        let line = line.trim_start_matches([' ', '/', '!', '>']);
        let is_fence = line.starts_with("```") || line.starts_with("~~~");
        match &mut open {
            None if is_fence => {
                let label = line.trim_start_matches(['`', '~', ' ']).to_owned();
                open =
                    Some(Block { place: format!("{path}:{number}"), label, code: String::new() });
            }
            None => {}
            Some(_) if is_fence => found.extend(open.take()),
            // A `#` hides a line from the reader, and not from the compiler.
            Some(block) => block.code.extend([line.strip_prefix("# ").unwrap_or(line), "\n"]),
        }
    }
    assert!(open.is_none(), "{path} has a code block without an end");
    found
}

fn pages() -> impl Iterator<Item = String> {
    let readmes = files("", "README.md").into_iter();
    readmes.chain(files("docs/", ".md"))
}

#[test]
fn rustdoc_compiles_every_page() {
    let listed = read("tests/manual/src/lib.rs");
    for page in pages() {
        let is_its_crates_front_page = page.strip_suffix("/README.md").is_some_and(|folder| {
            let root = fs::read_to_string(in_repository(&format!("{folder}/src/lib.rs")));
            root.is_ok_and(|root| root.contains(r#"#![doc = include_str!("../README.md")]"#))
        });
        assert!(
            is_its_crates_front_page
                || blocks(&page).is_empty()
                || listed.contains(&format!("\"{page}\"")),
            "add {page} to tests/manual/src/lib.rs"
        );
    }
}

#[test]
fn no_block_of_the_manual_has_a_label_that_spares_it_from_compiling() {
    const COMPILED: [&str; 2] = ["rust", "rust,no_run"];
    const NOT_CODE: [&str; 3] = ["sh", "text", "toml"];
    for Block { place, label, code } in pages().flat_map(|page| blocks(&page)) {
        if label == "cuda" {
            let kernels = read("tests/suite/tests/streams/kernels.cu");
            assert!(
                code.lines().skip(1).all(|line| kernels.contains(line)),
                "{place} is not compiled"
            );
            continue;
        }
        assert!(
            COMPILED.contains(&&*label) || NOT_CODE.contains(&&*label),
            "{place}: nothing compiles a block labelled `{label}`; use one of {COMPILED:?} or \
             {NOT_CODE:?}, or add a check for it here"
        );
    }
}
