//! `heat` gives one result, however it is run.

use std::io::Cursor;

use crate::rig::{Folder, value};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    any_number_of_ranks_agrees_on_the_host,
    ranks_with_one_cell_each_agree,
    the_picture_shows_heat_spreading_and_none_lost,
    mistakes_are_named_and_leave_the_old_picture,
    cuda_agrees_with_the_host_over_shared_memory,
    cuda_agrees_with_the_host_over_tcp,
    cuda_agrees_with_the_host_when_ordered_on_a_stream,
    cuda_agrees_with_the_host_as_a_graph,
];

const SMALL: &str = "--width 67 --height 45 --steps 60";
/// Its rows are too long for an eager message.
const WIDE: &str = "--width 16384 --height 13 --steps 20";

/// Runs each number of ranks, and compares it with one rank on the host.
fn agree(folder: &Folder, transport: &str, flags: &str, runs: &[(usize, &str)]) {
    for (ranks, plate) in runs {
        let alone =
            folder.launch(1, &format!("heat {plate} --memory host -o alone.png")).succeeds();
        let shared =
            folder.launch(*ranks, &format!("heat {plate} {flags}")).over(transport).succeeds();
        assert_eq!(value(&shared, "checksum"), value(&alone, "checksum"), "{shared}");
        assert!(folder.read("heat.png") == folder.read("alone.png"), "{shared}");
    }
}

fn any_number_of_ranks_agrees_on_the_host(folder: &Folder) {
    agree(folder, "shm", "--memory host", &[(2, WIDE), (3, SMALL), (4, SMALL), (7, SMALL)]);
    agree(folder, "ofi", "--memory host", &[(2, SMALL), (4, WIDE)]);
    agree(folder, "shm", "--memory host --threads 3", &[(1, SMALL)]);
}

fn ranks_with_one_cell_each_agree(folder: &Folder) {
    agree(folder, "shm", "--memory host", &[(5, "--width 1 --height 5 --steps 3")]);
}

fn the_picture_shows_heat_spreading_and_none_lost(folder: &Folder) {
    let [before, after] = [0, 200].map(|steps| {
        folder.launch(2, &format!("heat --width 60 --height 40 --steps {steps}")).succeeds();
        let mut reader =
            png::Decoder::new(Cursor::new(folder.read("heat.png"))).read_info().unwrap();
        assert_eq!(reader.info().size(), (60, 40));
        let mut levels = vec![0; 60 * 40];
        reader.next_frame(&mut levels).unwrap();
        let mean = levels.iter().map(|&level| f64::from(level)).sum::<f64>() / 2400.0;
        (mean, levels.into_iter().max().unwrap())
    });
    assert!((before.0 - after.0).abs() < 1.0, "{before:?} became {after:?}");
    assert!(before.1 == 255 && after.1 < 160, "{before:?} became {after:?}");
}

fn mistakes_are_named_and_leave_the_old_picture(folder: &Folder) {
    folder.write("heat.png", "old");
    folder.launch(3, "heat --height 2").fails_saying("3 ranks cannot share 2 rows");
    folder.launch(2, "heat --memory host -o missing/heat.png").fails_saying("cannot write");
    let without_gpu = folder.launch(2, "heat --memory device").env("CUDA_VISIBLE_DEVICES", "");
    without_gpu.fails_saying("--memory host");
    folder.launch(2, "heat --memory host --stream").fails_saying("--stream needs");
    folder.launch(2, "heat --memory host --graph").fails_saying("--graph needs");
    assert_eq!((folder.names(), folder.read("heat.png")), (vec!["heat.png".into()], b"old".into()));
}

fn cuda_agrees_with_the_host_over_shared_memory(folder: &Folder) {
    agree(folder, "shm", "--memory device", &[(1, SMALL), (2, WIDE), (4, SMALL)]);
}

fn cuda_agrees_with_the_host_over_tcp(folder: &Folder) {
    agree(folder, "ofi", "--memory device", &[(1, WIDE), (2, SMALL), (4, WIDE)]);
}

fn cuda_agrees_with_the_host_when_ordered_on_a_stream(folder: &Folder) {
    // More steps than a stream's queue holds.
    let long = "--width 256 --height 256 --steps 1500";
    agree(folder, "shm", "--stream", &[(1, SMALL), (2, long), (4, WIDE)]);
    agree(folder, "ofi", "--stream", &[(2, WIDE)]);
}

fn cuda_agrees_with_the_host_as_a_graph(folder: &Folder) {
    // The last steps are left over from the graph.
    let odd = "--width 67 --height 45 --steps 67";
    agree(folder, "shm", "--graph", &[(1, odd), (2, WIDE), (4, odd)]);
    agree(folder, "shm", "--graph --threads 3", &[(1, odd)]);
    agree(folder, "ofi", "--graph", &[(2, odd)]);
}
