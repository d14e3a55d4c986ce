//! Finds the sizes at which a pair of ranks changes protocol.

use rankwire::{Communicator, Route, Tag};

use crate::{KIB, MIB};

/// Where a transfer changes within one route: packets, the bounce buffer, and chunks.
const WITHIN_ROUTES: [usize; 5] = [32 * KIB, 64 * KIB, 256 * KIB, 512 * KIB, MIB];
const PROBE: u32 = 9000;
const FOUND: u32 = 9001;

/// The last size of each route that host messages take, rising. Both ranks call it.
pub fn of_routes(world: &Communicator, peer: usize) -> Vec<usize> {
    let mut bytes = vec![0_u8; 2 * MIB];
    if world.rank() > peer {
        while world.probe(peer, Tag::Any).unwrap().tag() == PROBE {
            world.recv(&mut bytes, peer, PROBE).unwrap();
        }
        return world.recv_vec(peer, FOUND).unwrap().0;
    }
    let route = |len: usize| -> Route { world.send(&bytes[..len], peer, PROBE).unwrap().route() };
    let (mut found, mut low, last) = (Vec::new(), 0, route(bytes.len()));
    while route(low) != last {
        let (first, mut high) = (route(low), bytes.len());
        while high - low > 1 {
            let middle = low.midpoint(high);
            *(if route(middle) == first { &mut low } else { &mut high }) = middle;
        }
        found.push(low);
        low = high;
    }
    world.send(&found, peer, FOUND).unwrap();
    found
}

/// One byte below, at and above each threshold, with some other sizes.
pub fn sizes_around(of_routes: &[usize], others: &[usize]) -> Vec<usize> {
    let edges = of_routes.iter().chain(&WITHIN_ROUTES);
    let mut sizes: Vec<_> = edges.flat_map(|&at| [at.saturating_sub(1), at, at + 1]).collect();
    sizes.extend(others);
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}
