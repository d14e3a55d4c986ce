//! The ranks of `ci/stress/kill-runs --keep-going`. They repeat every kind of call, check what arrives, and
//! recover from each death. Once a rank has died and half a second has passed without another, they end.
//!
//! With the argument `gpu`, their large messages move between buffers of a Level Zero device.

use std::time::{Duration, Instant};

use rankwire::collective::{InPlace, Op};
use rankwire::topology::Axis;
use rankwire::window::Window;
use rankwire::{Backend, BufferMut, Communicator, Device, ErrorKind, Result, SharedBuffer};

const LARGE: usize = 64 << 10;
const CALM: Duration = Duration::from_millis(500);

/// The bits of a rank's vote after a round.
const HAS_SUCCEEDED: u32 = 1;
const MAY_END: u32 = 2;

fn main() -> Result<()> {
    let world = rankwire::init()?;
    let wants_gpu = std::env::args().any(|it| it == "gpu");
    let device = wants_gpu.then(|| Device::for_rank(&world, Backend::LevelZero)).transpose()?;
    let device = device.map(|it| it.expect("there is a GPU"));
    let mut ranks = world.duplicate()?;
    world.agree(0)?;
    println!("up");
    let mut last_shrink: Option<Instant> = None;
    for round in 0_u64.. {
        let outcome = match round % 7 {
            0 | 1 => pass_along(&ranks, round, device.as_ref()),
            2 => meet_all(&ranks, round),
            3 => meet_neighbours(&ranks, round),
            4 => send_in_partitions(&ranks, round),
            5 => count_in_window(&ranks, SharedBuffer::new(LARGE)?),
            _ => count_in_window(&ranks, vec![0; LARGE]),
        };
        if let Err(error) = &outcome {
            assert!(matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Revoked), "{error}");
            ranks.revoke();
        }
        let is_calm = last_shrink.is_some_and(|it| it.elapsed() > CALM) && round % 7 == 6;
        let vote = u32::from(outcome.is_ok()) * HAS_SUCCEEDED + u32::from(is_calm) * MAY_END;
        let flags = ranks.agree(vote)?.flags;
        if flags & HAS_SUCCEEDED == 0 {
            (ranks, last_shrink) = (ranks.shrink()?, Some(Instant::now()));
        } else if flags & MAY_END != 0 {
            break;
        }
    }
    assert!(ranks.size() < world.size(), "a call has failed though no rank has died");
    println!("survived");
    world.finalize()
}

fn mark(rank: usize, round: u64) -> u64 {
    round << 16 | rank as u64
}

fn pass_along(ranks: &Communicator, round: u64, device: Option<&Device>) -> Result<()> {
    let (rank, size) = (ranks.rank(), ranks.size());
    let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
    let message = |rank| Vec::from_iter((0..LARGE as u64).map(|index| mark(rank, round) ^ index));
    let mut came = vec![0; LARGE];
    if let Some(device) = device {
        let (mut outgoing, mut incoming) = (device.alloc(LARGE)?, device.alloc::<u64>(LARGE)?);
        outgoing.write(0, &message(rank))?;
        for _ in 0..4 {
            ranks.sendrecv(&outgoing, next, 0, &mut incoming, last, 0)?;
        }
        came = incoming.to_vec()?;
    } else {
        ranks.sendrecv(&message(rank), next, 0, &mut came, last, 0)?;
    }
    assert!(came == message(last), "wrong bytes from rank {last}");
    Ok(())
}

/// On a node of more than eight ranks, these messages pass through the common rings.
fn meet_all(ranks: &Communicator, round: u64) -> Result<()> {
    let (rank, size) = (ranks.rank(), ranks.size());
    for distance in 1..size {
        let (to, from, mut came) =
            ((rank + distance) % size, (rank + size - distance) % size, [0; 500]);
        ranks.sendrecv(&[mark(rank, round); 500], to, 1, &mut came, from, 1)?;
        assert!(came == [mark(from, round); 500], "wrong bytes from rank {from}");
    }
    let mut sums = vec![round; LARGE];
    ranks.allreduce(InPlace, &mut sums, Op::Sum)?;
    assert!(sums.iter().all(|&sum| sum == round * size as u64), "a wrong sum");
    Ok(())
}

fn meet_neighbours(ranks: &Communicator, round: u64) -> Result<()> {
    let (rank, size) = (ranks.rank(), ranks.size());
    let grid = ranks.grid(&[Axis::periodic(size)])?.expect("all are members");
    let mut came = vec![0; 2 * LARGE];
    let ring = grid.as_graph();
    ring.neighbour_allgather(&vec![mark(rank, round); LARGE], &mut came)?;
    for (block, from) in came.chunks(LARGE).zip([(rank + size - 1) % size, (rank + 1) % size]) {
        assert!(block.iter().all(|&it| it == mark(from, round)), "wrong bytes from rank {from}");
    }
    Ok(())
}

fn send_in_partitions(ranks: &Communicator, round: u64) -> Result<()> {
    let (rank, partner) = (ranks.rank(), ranks.rank() ^ 1);
    let mut data = vec![mark(rank, round); LARGE];
    if rank > partner {
        ranks.partitioned_recv(4, partner, 2)?.run(&mut data, |_| ())?;
        assert!(
            data.iter().all(|&it| it == mark(partner, round)),
            "wrong bytes from rank {partner}"
        );
    } else if partner < ranks.size() {
        let mut parts = data.chunks(LARGE / 4).enumerate();
        let mut send = ranks.partitioned_send::<u64>(4, LARGE / 4, partner, 2)?;
        send.run(|round| parts.try_for_each(|(index, part)| round.ready(index, part)))??;
    }
    Ok(())
}

fn count_in_window(
    ranks: &Communicator,
    zeros: impl BufferMut<Element = u64> + Send + 'static,
) -> Result<()> {
    let (mut window, ones) = (ranks.window(zeros)?, vec![1_u64; LARGE]);
    for lock in [Window::lock, Window::lock_shared] {
        let epoch = lock(&mut window, 0)?;
        epoch.accumulate(&ones, (0, 0), Op::Sum)?;
        epoch.end()?;
    }
    ranks.barrier()?;
    let due = if ranks.rank() == 0 { 2 * ranks.size() as u64 } else { 0 };
    assert!(window.local()?.as_slice()?.iter().all(|&it| it == due), "a wrong count");
    window.free().map(drop)
}
