//! The parts of the manual that repeat the code agree with it, and its code is checked.

mod blocks;
mod refusals;

use std::fs;
use std::path::{Path, PathBuf};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

#[test]
fn the_readme_shows_the_ring_example_as_it_is() {
    let example = "examples/ring/src/main.rs";
    let block = format!("```rust\n{}```\n", read(example));
    assert!(read("README.md").contains(&block), "copy {example} into README.md");
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = read("README.md");
    for entry in fs::read_dir(in_repository("docs")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let is_linked = readme.contains(&format!("](docs/{name})"));
        assert!(is_linked || !name.ends_with(".md"), "add docs/{name} to the table in README.md");
    }
}

#[test]
fn the_settings_page_holds_the_table_of_settings() {
    const HEADING: &str = "| variable | default | meaning |\n|---|---|---|\n";
    let row = |setting: rankwire::info::Setting| {
        let default = match setting.default {
            "" => "unset".to_owned(),
            value => format!("`{value}`"),
        };
        format!("| `{}` | {default} | {} |\n", setting.name, setting.help)
    };
    let rows: String =
        rankwire::info::Info::gather().unwrap().settings.into_iter().map(row).collect();
    let path = "docs/settings.md";
    let page = read(path);
    let (before, rest) = page.split_once(HEADING).expect("the page has lost its table");
    let after: String = rest.split_inclusive('\n').skip_while(|it| it.starts_with('|')).collect();
    let wanted = [before, HEADING, &rows, &after].concat();
    if std::env::var_os("TEST_UPDATE_DOCS").is_some() {
        fs::write(in_repository(path), &wanted).unwrap();
    }
    assert!(
        read(path) == wanted,
        "{path} is out of date; run: TEST_UPDATE_DOCS=1 cargo test -p rankwire-manual --test pages"
    );
}
