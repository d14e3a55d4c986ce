//! `cholesky` finds the factor wherever its tiles are worked on.

use std::thread;

use crate::rig::{Folder, value};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    every_split_works_on_the_host,
    tiles_need_not_divide_the_matrix,
    too_many_tiles_are_refused,
    cuda_factors_with_every_policy,
    cuda_tiles_need_not_divide_the_matrix,
];

/// Checks the residual, and that only the splits that were taken moved a tile.
fn check(
    folder: &Folder,
    memory: &str,
    transport: &str,
    ranks: usize,
    [size, tile]: [usize; 2],
    split: &str,
) {
    let words = format!("cholesky --size {size} --tile {tile} --split {split} --memory {memory}");
    let printed = folder.launch(ranks, &words).over(transport).succeeds();
    let residual: f64 = value(&printed, "residual").parse().unwrap();
    println!("{words}, on {ranks} ranks: residual {residual:e}");
    assert!(residual < 1e-5, "{printed}");
    let tiles = size.div_ceil(tile);
    let taken = match split {
        "always" => tiles,
        "never" => 0,
        _ => tiles / 2,
    };
    let counts = [
        "splits taken",
        "splits declined",
        "transfers for splits taken",
        "transfers for splits declined",
    ]
    .map(|label| value(&printed, label).parse::<usize>().unwrap());
    let downloads = if memory == "device" { taken } else { 0 };
    assert_eq!(counts, [taken, tiles - taken, downloads, 0], "{printed}");
}

fn every_split_works_on_the_host(folder: &Folder) {
    for ranks in [1, 2, 4] {
        for split in ["always", "never", "sometimes"] {
            check(folder, "host", "shm", ranks, [256, 128], split);
        }
    }
}

fn tiles_need_not_divide_the_matrix(folder: &Folder) {
    check(folder, "host", "ofi", 3, [431, 70], "sometimes");
    check(folder, "host", "shm", 2, [9, 1], "always");
    check(folder, "host", "shm", 2, [1, 128], "never");
}

fn too_many_tiles_are_refused(folder: &Folder) {
    folder.launch(2, "cholesky --size 4096 --tile 1").fails_saying("--tile 32 or more");
}

fn cuda_factors_with_every_policy(folder: &Folder) {
    // The policies run side by side, which makes twelve ranks at most.
    thread::scope(|scope| {
        for split in ["always", "never", "sometimes"] {
            scope.spawn(move || {
                for shape in [[256, 128], [4096, 256]] {
                    for ranks in [1, 2, 4] {
                        check(folder, "device", "shm", ranks, shape, split);
                    }
                }
            });
        }
    });
}

fn cuda_tiles_need_not_divide_the_matrix(folder: &Folder) {
    check(folder, "device", "ofi", 3, [431, 70], "sometimes");
}
