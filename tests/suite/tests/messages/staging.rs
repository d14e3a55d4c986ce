//! Many staged transfers at once, over few chunks and over two transports.

use rankwire::{Communicator, Route};
use rankwire_suite::{BACKENDS, Case, Gpu, Setup, expect};

use crate::{MIB, case, thresholds};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        for setup in [Setup::SharedMemory, Setup::Tcp] {
            let case = case!(backend, 4, no_chunk_lands_in_the_wrong_place).over(setup);
            let case = case.env("RANKWIRE_IPC", "0").env("RANKWIRE_STAGING_CHUNK", "256KiB");
            cases.push(case.env("RANKWIRE_STAGING_CHUNKS", "4").timeout(60 + 3 * rounds()));
        }
        cases.push(case!(backend, 4, near_and_far_peers_are_served_at_once).over(Setup::TwoNodes));
    }
    cases
}

/// A round moves 100 MB, so the long run is left to those who ask for it.
fn rounds() -> u64 {
    if std::env::var_os("TEST_SOAK").is_some() { 1000 } else { 20 }
}

fn no_chunk_lands_in_the_wrong_place(world: &Communicator, gpu: &Gpu) {
    let rank = world.rank();
    let buffers = || (0..16).map(|_| gpu.buffer(gpu.device_kind(), 2 * MIB)).collect::<Vec<_>>();
    let (outgoing, incoming) = (buffers(), buffers());
    for round in 0..rounds() {
        let message = |from: usize, index: usize| {
            let seed = (round * 4 + from as u64) * 16 + index as u64;
            (seed, fastrand::Rng::with_seed(!seed).usize(MIB..=2 * MIB))
        };
        let hop = |index: usize| 1 + index % 3;
        for (index, buffer) in outgoing.iter().enumerate() {
            let (seed, len) = message(rank, index);
            buffer.fill(..len, seed);
        }
        let post = |index: usize| {
            let (to, from) = ((rank + hop(index)) % 4, (rank + 4 - hop(index)) % 4);
            let send = world.isend(outgoing[index].part(..message(rank, index).1), to, 0);
            (send, world.irecv(incoming[index].part(..), from, 0))
        };
        for (index, (send, receive)) in
            (0..16).map(post).collect::<Vec<_>>().into_iter().enumerate()
        {
            let (sent, received) = (send.wait().unwrap().1, receive.wait().unwrap().1);
            let ((seed, len), what) =
                (message(received.peer(), index), format!("round {round}, message {index}"));
            let is_staged = [sent, received].iter().all(|it| it.route() == Route::Staged);
            expect!(is_staged && received.bytes() == len, "{what}: {sent:?}, {received:?}");
            incoming[index].expect(..len, seed, what);
        }
    }
}

fn near_and_far_peers_are_served_at_once(world: &Communicator, gpu: &Gpu) {
    let rank = world.rank();
    assert_eq!(world.local_rank(), rank % 2);
    let [near, far] = [rank ^ 1, rank ^ 2].map(|peer| {
        let sizes =
            thresholds::sizes_around(&thresholds::of_routes(world, peer), &[100_000, 200_000]);
        (peer, sizes, [(); 2].map(|()| gpu.buffer(gpu.device_kind(), 2 * MIB)))
    });
    let pairs = near.1.iter().flat_map(|&near| far.1.iter().map(move |&far| [near, far]));
    for (lens, step) in pairs.zip(0_u64..) {
        let seed = |from: usize, to: usize| step * 16 + (from * 4 + to) as u64;
        let sides = [(&near, lens[0], true), (&far, lens[1], false)];
        for ((peer, _, [ours, _]), len, _) in sides {
            ours.fill(..len, seed(rank, *peer));
        }
        let requests = sides.map(|((peer, _, [ours, theirs]), len, _)| {
            [world.isend(ours.part(..len), *peer, 0), world.irecv(theirs.part(..len), *peer, 0)]
        });
        for (((peer, _, [_, theirs]), len, is_near), requests) in sides.into_iter().zip(requests) {
            let [route, _] = requests.map(|request| request.wait().unwrap().1.route());
            let is_far = matches!(route, Route::Inject | Route::Eager | Route::Direct);
            let what = format!("sizes {lens:?} from rank {peer}");
            expect!(route == Route::Staged || is_far != is_near, "{what} took {route}");
            theirs.expect(..len, seed(*peer, rank), what);
        }
    }
}
