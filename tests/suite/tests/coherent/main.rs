//! Tests of coherent buffers on launched ranks.

mod messages;
mod model;
mod tiles;

use rankwire::Communicator;
use rankwire::coherent::{Coherent, Place};
use rankwire::{Backend, Buffer};
use rankwire_suite::{BACKENDS, Case, Setup};

/// The tag with which a rank reads and writes its own GPU memory, by sending to itself.
const TO_SELF: u32 = 99;

fn main() -> std::process::ExitCode {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        cases.push(Case::on_gpu(backend, "random_operations_agree_with_a_model", 1, model::run));
        cases.push(Case::on_gpu(backend, "sub_tiles_see_what_the_gpu_wrote", 1, tiles::nest));
        for setup in [Setup::SharedMemory, Setup::Tcp] {
            let name = "sends_leave_from_the_cheapest_copy";
            let body = move |world: &_, gpu: &_| messages::cheapest(world, gpu, setup);
            cases.push(Case::on_gpu(backend, name, 2, body).over(setup));
        }
    }
    let (cuda, level_zero) = (Backend::Cuda, Backend::LevelZero);
    cases.extend([
        Case::on_gpu(cuda, "queued_work_is_waited_for", 1, tiles::queued_work),
        Case::on_gpu(level_zero, "a_refused_transfer_marks_nothing", 1, tiles::refusals),
        Case::on_gpu(level_zero, "threads_share_one_transfer", 1, tiles::threads),
        Case::new("a_late_cancel_keeps_the_message", 2, messages::late_cancel),
        Case::new("an_unmatched_receive_keeps_the_only_copy", 2, messages::unmatched),
    ]);
    rankwire_suite::main(cases)
}

fn download(world: &Communicator, elements: &(impl Buffer + ?Sized), len: usize) -> Vec<u32> {
    let (mut seen, me) = (vec![0; len], world.rank());
    world.sendrecv(elements, me, TO_SELF, &mut seen, me, TO_SELF).unwrap();
    seen
}

/// Acquires a place to read, and gives what its memory really holds.
fn contents(world: &Communicator, buffer: &Coherent<u32>, place: Place<'_>) -> Vec<u32> {
    match place {
        Place::Device(device) => download(world, &buffer.read_on(device).unwrap(), buffer.len()),
        _ => buffer.read().unwrap().to_vec(),
    }
}

fn numbers(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}
