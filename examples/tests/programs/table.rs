//! `table` loses no insert, wherever its window lies.

use crate::rig::{Folder, value};
use crate::{Trials, named};

pub const TRIALS: Trials =
    named![every_insert_is_counted, a_full_table_is_reported, cuda_tables_count_every_insert];

/// Few keys in few slots make the ranks collide.
fn check(folder: &Folder, memory: &str) {
    for (ranks, transport) in [(1, "auto"), (3, "auto"), (3, "ofi")] {
        let words = format!("table --keys 20 --slots 24 --inserts 300 --memory {memory}");
        let printed = folder.launch(ranks, &words).over(transport).succeeds();
        assert_eq!(value(&printed, "different keys"), "20");
        assert_eq!(value(&printed, "counted"), (300 * ranks).to_string());
    }
}

fn every_insert_is_counted(folder: &Folder) {
    check(folder, "host");
}

fn cuda_tables_count_every_insert(folder: &Folder) {
    check(folder, "device");
}

fn a_full_table_is_reported(folder: &Folder) {
    folder.launch(2, "table --slots 4 --memory host").fails_saying("all 8 slots are taken");
}
