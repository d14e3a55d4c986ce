//! Completion means that the copy has ended, and copies do not wait for the user's kernels.

use rankwire::{Backend, Communicator, RawBuffer, wait_any};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup};

use crate::case;
use crate::cuda_user::{Pushed, Spinner, cu};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            cases.push(case!(backend, 2, a_buffer_is_free_the_moment_its_request_ends).over(setup));
        }
    }
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        cases.push(
            case!(Backend::Cuda, 2, a_message_releases_a_spinning_kernel).over(setup).alone(),
        );
    }
    cases
}

fn a_buffer_is_free_the_moment_its_request_ends(world: &Communicator, gpu: &Gpu) {
    let (rank, peer) = (world.rank() as u64, 1 - world.rank());
    // From 1 B to 64 MiB, evenly on a logarithmic scale.
    let len = |tag: u32| 2_f64.powf(f64::from(tag) * 26.0 / 63.0).round() as usize;
    let seed = |from: u64, tag: u32| from * 64 + u64::from(tag);
    let mut flights = Vec::new();
    for (tag, is_send) in (0..64).flat_map(|tag| [(tag, true), (tag, false)]) {
        let buffer = gpu.buffer(gpu.device_kind(), len(tag));
        if is_send {
            buffer.fill(.., seed(rank, tag));
        }
        flights.push((buffer, tag, is_send));
    }
    let mut requests: Vec<_> = (flights.iter())
        .map(|(buffer, tag, is_send)| match is_send {
            true => world.isend(buffer.part(..), peer, *tag),
            false => world.irecv(buffer.part(..), peer, *tag),
        })
        .collect();
    // Freeing would wait for the GPU, and hide a copy that is still running.
    let mut ended = Vec::new();
    while let Some(index) = wait_any(&mut requests) {
        let ((buffer, tag, is_send), request) = (flights.remove(index), requests.remove(index));
        request.wait().unwrap();
        // The last bytes are the last to be copied, so they come first.
        let tail = len(tag).saturating_sub(64);
        if is_send {
            buffer.fill(tail.., u64::MAX);
            buffer.fill(.., u64::MAX);
        } else {
            let at_once = buffer.read::<u8>(tail..);
            buffer.expect(.., seed(1 - rank, tag), format_args!("{} B", len(tag)));
            rankwire_suite::expect!(
                at_once == buffer.read::<u8>(tail..),
                "{} B came late",
                len(tag)
            );
        }
        ended.push(buffer);
    }
}

fn a_message_releases_a_spinning_kernel(world: &Communicator, gpu: &Gpu) {
    let _current = Pushed::new(gpu.device().raw_context().addr());
    for kind in [gpu.device_kind(), Kind::Host] {
        if world.rank() == 0 {
            let ones = gpu.buffer(kind, 4096);
            ones.write(0, &[1_u8; 4096]);
            world.barrier().unwrap();
            world.send(&ones.part(..), 1, 0).unwrap();
            world.barrier().unwrap();
            continue;
        }
        let spinner = Spinner::start(0, false);
        let release = std::ptr::with_exposed_provenance::<u8>(spinner.release.address());
        world.barrier().unwrap();
        // SAFETY: the memory is never freed, and the kernel is there to see it written.
        let status = world.recv(&mut unsafe { RawBuffer::new(release, 4096) }, 0, 0).unwrap();
        // SAFETY: a context is current.
        unsafe { cu!(cuCtxSynchronize()) };
        spinner.assert_not_waited_for(&format!("a message from {kind} by {}", status.route()));
        world.barrier().unwrap();
    }
}
