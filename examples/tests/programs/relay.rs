//! `relay` copies any file, and loses nothing when it cannot.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{env, fs};

use crate::rig::Folder;
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    files_of_any_length_arrive_unchanged,
    files_cross_level_zero_device_memory,
    pipes_serve_at_both_ends,
    standard_output_keeps_what_it_held,
    a_file_can_be_relayed_onto_itself,
    links_and_permissions_are_kept,
    a_failure_leaves_the_folder_as_it_was,
    cuda_carries_a_large_real_file,
];

const CHUNK: usize = 4 << 20;

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn files_of_any_length_arrive_unchanged(folder: &Folder) {
    let runs = [(2, "ofi", 6 * CHUNK + 1), (1, "shm", 5 * CHUNK), (3, "shm", 1), (2, "shm", 0)];
    for (ranks, transport, len) in runs {
        folder.write("from", noise(len));
        folder.launch(ranks, "relay from to --memory host").over(transport).succeeds();
        assert!(folder.read("to") == noise(len), "{len} bytes on {ranks} ranks");
    }
}

fn files_cross_level_zero_device_memory(folder: &Folder) {
    for (transport, len) in [("shm", 5 * CHUNK + 3), ("ofi", CHUNK), ("shm", 0)] {
        folder.write("from", noise(len));
        let job = folder.launch(2, "relay from to").over(transport).env("CUDA_VISIBLE_DEVICES", "");
        let printed = job.env(ze_test_driver::LOADER_VARIABLE, ze_test_driver::path()).succeeds();
        assert!(printed.contains("device memory"), "{printed}");
        assert!(folder.read("to") == noise(len), "{len} bytes over {transport}");
    }
}

fn pipes_serve_at_both_ends(folder: &Folder) {
    folder.write("from", noise(CHUNK + 5));
    let script = r#"mkfifo in out; cat from >in & cat out >named &
        "$RANKWIRE" run -n 2 relay in out; wait
        cat from | "$RANKWIRE" run -n 2 relay - - | cat >standard"#;
    folder.shell(script).succeeds();
    assert!(folder.read("named") == folder.read("from"));
    assert!(folder.read("standard") == folder.read("from"));
    folder.launch(2, "relay in in").fails_saying("both FROM and TO");
}

fn standard_output_keeps_what_it_held(folder: &Folder) {
    folder.shell("echo old >log; echo new | relay /dev/stdin /dev/stdout >>log").succeeds();
    assert_eq!(folder.read("log"), b"old\nnew\n");
}

fn a_file_can_be_relayed_onto_itself(folder: &Folder) {
    folder.write("file", noise(5 * CHUNK + 7));
    folder.launch(2, "relay file ./file").succeeds();
    assert!(folder.read("file") == noise(5 * CHUNK + 7));
}

fn links_and_permissions_are_kept(folder: &Folder) {
    let script = "echo new >from; echo old >private; chmod 600 private
        ln -s private link; ln -s absent dangling; relay from link; relay from dangling";
    folder.shell(script).succeeds();
    assert!(folder.path("link").is_symlink() && folder.path("dangling").is_symlink());
    assert_eq!([folder.read("private"), folder.read("absent")], [b"new\n"; 2]);
    assert_eq!(folder.path("private").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

fn a_failure_leaves_the_folder_as_it_was(folder: &Folder) {
    folder.write("from", noise(10 * CHUNK));
    folder.write("to", "old");
    folder.launch(2, "relay absent to").fails_saying("cannot read \"absent\": No such file");
    folder.launch(2, "relay . to").fails_saying("cannot read \".\": Is a directory");
    folder.launch(2, "relay from absent/to").fails_saying("cannot write \"absent/to\": No such");
    folder.launch(2, "relay from absent/").fails_saying("cannot write \"absent/\"");
    folder.launch(2, "relay from .").fails_saying("cannot write \".\": Is a directory");
    folder.launch(2, "relay from /dev/full").fails_saying("No space left");
    // A limit on the size of files stands in for a disk that fills half-way.
    let limited = "sh -c 'trap \"\" XFSZ; ulimit -f 32768; exec relay from to'";
    folder.launch(2, limited).over("ofi").fails_saying("cannot write \"to\": File too large");
    assert_eq!(folder.names(), ["from", "to"]);
    assert_eq!(folder.read("to"), b"old");
}

/// `TEST_LARGE_FILE`, or the largest library of CUDA or its driver.
fn large_file() -> PathBuf {
    let largest = || {
        let folders = [
            "/usr/local/cuda/lib64",
            "/usr/local/nvidia/lib64",
            "/usr/lib/x86_64-linux-gnu",
            "/usr/lib/aarch64-linux-gnu",
            "/usr/lib64",
        ];
        let entries = folders.into_iter().flat_map(fs::read_dir).flatten().flatten();
        let is_cuda = |name: &str| name.starts_with("libcu") || name.starts_with("libnv");
        let libraries = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_cuda));
        libraries
            .map(|entry| entry.path())
            .max_by_key(|path| path.metadata().map_or(0, |m| m.len()))
    };
    let path = env::var_os("TEST_LARGE_FILE").map(PathBuf::from).or_else(largest);
    let path = path.filter(|path| path.metadata().is_ok_and(|about| about.len() > 100_000_000));
    path.expect("set TEST_LARGE_FILE to a file of over 100 MB").canonicalize().unwrap()
}

fn cuda_carries_a_large_real_file(folder: &Folder) {
    let script = r#""$RANKWIRE" run -n 2 relay "$FILE" to --memory device; cmp "$FILE" to; rm to"#;
    for transport in ["shm", "ofi"] {
        folder.shell(script).env("FILE", large_file()).over(transport).succeeds();
    }
}
