//! Every form of point-to-point call, and MPI's rules for it.

use bytes::Bytes;
use rankwire::{
    Backend, Communicator, ErrorKind, Source, Tag, test_all, test_any, wait_all, wait_any,
};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup, TestBuffer, expect, pattern};

use crate::{KIB, MIB, case};

const SIZES: [usize; 4] = [1, 4 * KIB, 100_000, MIB + 1];
const NOTHING: [u8; 0] = [];

/// Ranks 0 and 1, each with a buffer of one kind and a message length.
struct Pair<'a> {
    world: &'a Communicator,
    peer: usize,
    ours: &'a TestBuffer,
    theirs: &'a TestBuffer,
    len: usize,
    seed: u64,
    name: String,
}

macro_rules! named {
    ($($check:ident),* $(,)?) => { &[$((stringify!($check), $check)),*] };
}

type Check = fn(&Pair);

const CHECKS: &[(&str, Check)] = named![
    blocking_calls_carry_the_status,
    sendrecv_exchanges,
    owned_requests_are_awaited,
    scoped_requests_end_with_the_scope,
    a_synchronous_send_waits_for_its_receive,
    a_rank_sends_to_itself,
    a_probe_describes_and_a_matched_probe_takes,
    cancelling_loses_no_message,
    a_long_message_is_an_error_that_writes_nothing_beyond,
    a_short_message_leaves_the_rest_alone,
    a_small_host_message_does_not_overtake,
];

pub fn cases() -> Vec<Case> {
    use Setup::*;
    let mut cases = Vec::new();
    for setup in [SharedMemory, Tcp, Tcp2, FabricShm, Strict, TwoNodes] {
        cases.push(case!(4, calls_keep_their_rules).over(setup));
    }
    for backend in BACKENDS {
        for setup in [SharedMemory, Tcp, Setup::with_hmem(backend)] {
            cases.push(case!(backend, 2, calls_take_gpu_memory).over(setup));
        }
    }
    cases
}

fn calls_keep_their_rules(world: &Communicator) {
    check_pairs(world, None, &Kind::HOST);
    lengths_need_not_be_known(world);
    sets_of_requests_are_waited_for_and_tested(world);
    wildcards_take_each_senders_messages_in_order(world);
    no_rank_leaves_a_barrier_before_all_have_come(world);
    assert_eq!(world.send(&0_u8, 4, 0).unwrap_err().kind(), ErrorKind::InvalidRank);
    let failed = world.irecv(vec![7_u8], 4, 0).wait().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::InvalidRank, vec![7]));
}

fn calls_take_gpu_memory(world: &Communicator, gpu: &Gpu) {
    check_pairs(world, Some(gpu), &gpu.kinds()[Kind::HOST.len()..]);
    typed_buffers_and_their_views_are_sent(world, gpu);
    if gpu.backend() == Backend::Cuda {
        cuda_slices_are_sent_after_their_queued_work(world, gpu);
    }
}

fn check_pairs(world: &Communicator, gpu: Option<&Gpu>, kinds: &[Kind]) {
    let mut seed = 0;
    for &kind in kinds {
        let [ours, theirs] = &[(); 2].map(|()| TestBuffer::new(gpu, kind, 2 * MIB));
        for (len, (name, check)) in
            SIZES.iter().flat_map(|&len| CHECKS.iter().map(move |it| (len, it)))
        {
            seed += 4;
            let (name, peer) = (format!("{name}, {kind}, {len} B"), world.rank() ^ 1);
            let pair = Pair { world, peer, ours, theirs, len, seed, name };
            ours.fill(..len, seed + world.rank() as u64);
            theirs.fill(..len + 64, !seed);
            world.barrier().unwrap();
            check(&pair);
        }
    }
    world.barrier().unwrap();
}

impl Pair<'_> {
    fn outgoing(&self) -> rankwire::RawBuffer {
        self.ours.part(..self.len)
    }

    fn incoming(&self) -> rankwire::RawBuffer {
        self.theirs.part(..self.len)
    }

    fn expect_message(&self) {
        self.theirs.expect(..self.len, self.seed + self.peer as u64, &self.name);
    }

    fn expect_untouched_from(&self, start: usize) {
        let before = pattern(!self.seed, self.len + 64);
        let found = self.theirs.read::<u8>(start..self.len + 64);
        expect!(found == before[start..], "{}: wrote past byte {start}", self.name);
    }

    fn meet(&self) {
        self.world.sendrecv(&NOTHING, self.peer, 99, &mut [0_u8; 0], self.peer, 99).unwrap();
    }
}

impl Drop for Pair<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {}", self.name);
        }
    }
}

fn blocking_calls_carry_the_status(pair @ &Pair { world, peer, len, .. }: &Pair) {
    if world.rank() < peer {
        assert_eq!(world.send(&pair.outgoing(), peer, u32::MAX).unwrap().bytes(), len);
    }
    let status = world.recv(&mut pair.incoming(), Source::Any, Tag::Any).unwrap();
    assert_eq!((status.peer(), status.tag(), status.bytes()), (peer, u32::MAX, len));
    if world.rank() > peer {
        world.ssend(&pair.outgoing(), peer, u32::MAX).unwrap();
    }
    pair.expect_message();
}

fn sendrecv_exchanges(pair @ &Pair { world, peer, .. }: &Pair) {
    world.sendrecv(&pair.outgoing(), peer, 1, &mut pair.incoming(), peer, 1).unwrap();
    pair.expect_message();
}

fn owned_requests_are_awaited(pair @ &Pair { world, peer, .. }: &Pair) {
    let (send, receive) =
        (world.isend(pair.outgoing(), peer, 1), world.irecv(pair.incoming(), peer, 1));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { tokio::try_join!(send, receive) }).unwrap();
    pair.expect_message();
}

fn scoped_requests_end_with_the_scope(pair @ &Pair { world, peer, .. }: &Pair) {
    let (outgoing, mut incoming, mut unused) = (pair.outgoing(), pair.incoming(), 0_u8);
    let cancelled = world.scope(|scope| {
        scope.issend(&outgoing, peer, 1);
        scope.irecv(&mut incoming, peer, 1);
        scope.irecv(&mut unused, peer, 2).cancel().unwrap()
    });
    assert_eq!(cancelled.unwrap(), None);
    pair.expect_message();
}

fn a_synchronous_send_waits_for_its_receive(pair @ &Pair { world, peer, .. }: &Pair) {
    let mut send = world.issend(pair.outgoing(), peer, 1);
    world.probe(peer, 1).unwrap();
    pair.meet();
    assert!(!send.test());
    pair.meet();
    world.recv(&mut pair.incoming(), peer, 1).unwrap();
    send.wait().unwrap();
    pair.expect_message();
}

fn a_rank_sends_to_itself(pair @ &Pair { world, len, seed, .. }: &Pair) {
    let rank = world.rank();
    let send = world.isend(pair.outgoing(), rank, 1);
    assert_eq!(world.recv(&mut pair.incoming(), rank, 1).unwrap().peer(), rank);
    send.wait().unwrap();
    pair.theirs.expect(..len, seed + rank as u64, &pair.name);
}

fn a_probe_describes_and_a_matched_probe_takes(pair @ &Pair { world, peer, len, .. }: &Pair) {
    assert_eq!(world.try_probe(peer, 1).unwrap(), None);
    assert!(world.try_matched_probe(peer, 1).unwrap().is_none());
    pair.meet();
    let sends = [(); 2].map(|()| world.isend(pair.outgoing(), peer, 1));
    let probed = world.probe(Source::Any, 1).unwrap();
    assert_eq!((probed.peer(), probed.tag(), probed.bytes()), (peer, 1, len));
    let [discarded, message] = [(); 2].map(|()| world.matched_probe(peer, 1).unwrap());
    assert_eq!((message.probed(), world.try_probe(peer, 1).unwrap()), (probed, None));
    drop(discarded);
    if world.rank() < peer {
        message.recv(&mut pair.incoming()).unwrap();
    } else {
        message.irecv(pair.incoming()).wait().unwrap();
    }
    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    pair.expect_message();
}

fn cancelling_loses_no_message(pair @ &Pair { world, peer, len, .. }: &Pair) {
    assert_eq!(world.irecv(pair.incoming(), peer, 1).cancel().unwrap().1, None);
    drop(world.irecv(pair.incoming(), peer, 1));
    pair.meet();
    let send = world.isend(pair.outgoing(), peer, 1);
    world.probe(peer, 1).unwrap();
    pair.expect_untouched_from(0);
    let (_, status) = world.irecv(pair.incoming(), peer, 1).cancel().unwrap();
    assert_eq!(status.map(|status| status.bytes()), Some(len));
    send.wait().unwrap();
    pair.expect_message();
}

fn a_long_message_is_an_error_that_writes_nothing_beyond(pair: &Pair) {
    let &Pair { world, peer, len, seed, .. } = pair;
    for (room, is_early) in [(0, true), (len / 2, false), (len - 1, true)] {
        let post = || world.irecv(pair.theirs.part(..room), peer, 1);
        let early = is_early.then(post);
        pair.meet();
        let send = world.isend(pair.outgoing(), peer, 1);
        let receive = early.unwrap_or_else(|| world.probe(peer, 1).map(|_| post()).unwrap());
        let error = receive.wait().unwrap_err().error;
        assert_eq!((error.kind(), error.status().unwrap().bytes()), (ErrorKind::Truncated, len));
        send.wait().unwrap();
        pair.theirs.expect(..room, seed + peer as u64, &pair.name);
        pair.expect_untouched_from(room);
    }
    sendrecv_exchanges(pair);
}

fn a_short_message_leaves_the_rest_alone(pair @ &Pair { world, peer, len, .. }: &Pair) {
    let mut room = pair.theirs.part(..);
    assert_eq!(world.sendrecv(&NOTHING, peer, 1, &mut room, peer, 1).unwrap().bytes(), 0);
    pair.expect_untouched_from(0);
    assert_eq!(world.sendrecv(&pair.outgoing(), peer, 1, &mut room, peer, 1).unwrap().bytes(), len);
    pair.expect_message();
    pair.expect_untouched_from(len);
}

fn a_small_host_message_does_not_overtake(pair @ &Pair { world, peer, len, .. }: &Pair) {
    let (first, second) = (world.isend(pair.outgoing(), peer, 1), world.isend(7_u16, peer, 1));
    assert_eq!(world.recv(&mut pair.incoming(), peer, Tag::Any).unwrap().bytes(), len);
    assert_eq!(world.recv_vec::<u16>(peer, 1).unwrap().0, [7]);
    first.wait().unwrap();
    second.wait().unwrap();
    pair.expect_message();
}

fn lengths_need_not_be_known(world: &Communicator) {
    let peer = world.rank() ^ 2;
    for len in [0, 3, MIB + 1] {
        let send = world.isend(Bytes::from(pattern(1, len)), peer, 1);
        if len > 0 {
            assert_eq!(world.recv_vec::<u32>(peer, 1).unwrap_err().kind(), ErrorKind::Mismatch);
        }
        assert!(world.recv_bytes(peer, 1).unwrap() == pattern(1, len));
        send.wait().unwrap();
    }
    let send = world.isend("late".to_owned(), peer, 2);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let message = runtime.block_on(world.matched_probe_async(peer, 2)).unwrap();
    assert_eq!(&message.irecv([0_u8; 4]).wait().unwrap().0, b"late");
    send.wait().unwrap();
}

fn sets_of_requests_are_waited_for_and_tested(world: &Communicator) {
    let peer = world.rank() ^ 2;
    let mut requests: Vec<_> = (0..4).map(|tag| world.irecv(9_u32, peer, tag)).collect();
    assert_eq!((test_any(&mut requests), test_all(&mut requests)), (None, false));
    world.barrier().unwrap();
    world.send(&2_u32, peer, 2).unwrap();
    assert_eq!(wait_any(&mut requests), Some(2));
    assert_eq!((test_any(&mut requests), test_all(&mut requests)), (Some(2), false));
    world.barrier().unwrap();
    [3_u32, 0, 1].iter().for_each(|tag| _ = world.send(tag, peer, *tag).unwrap());
    wait_all(&mut requests);
    assert!(test_all(&mut requests));
    assert!(requests.drain(..).map(|request| request.wait().unwrap().0).eq(0..4));
    assert_eq!(wait_any(&mut requests), None);
    world.barrier().unwrap();
}

fn wildcards_take_each_senders_messages_in_order(world: &Communicator) {
    const EACH: u32 = 200;
    let len = |number: u32| if number % 7 == 3 { 30_000 } else { 1 };
    let numbered = (0..EACH).flat_map(|number| (0..4).map(move |to| (number, to)));
    let mut sends: Vec<_> = numbered
        .map(|(number, to)| world.isend(vec![number; len(number)], to, number % 5))
        .collect();
    let (mut next, mut room) = ([0; 4], vec![0_u32; 30_000]);
    for _ in 0..4 * EACH {
        let status = world.recv(&mut room, Source::Any, Tag::Any).unwrap();
        let number = next[status.peer()];
        assert_eq!((status.count::<u32>(), status.tag()), (Some(len(number)), number % 5));
        assert_eq!(room[len(number) - 1], number);
        next[status.peer()] += 1;
    }
    wait_all(&mut sends);
    world.barrier().unwrap();
}

fn no_rank_leaves_a_barrier_before_all_have_come(world: &Communicator) {
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    for late in 0..world.size() {
        if world.rank() == late {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        let came = now();
        world.barrier().unwrap();
        let left = now();
        let told = world.isend([came.tv_sec, came.tv_nsec], (world.rank() + 1) % 4, 1);
        let (other_came, _) = world.recv_vec::<i64>((world.rank() + 3) % 4, 1).unwrap();
        assert!(other_came[..] <= [left.tv_sec, left.tv_nsec][..]);
        told.wait().unwrap();
    }
}

fn typed_buffers_and_their_views_are_sent(world: &Communicator, gpu: &Gpu) {
    let (peer, count) = (1 - world.rank(), 100_000);
    let numbers = |rank: usize| (0..count).map(|at| (at * 2 + rank) as u32).collect::<Vec<_>>();
    let [mut ours, theirs] = [(); 2].map(|()| gpu.device().alloc::<u32>(count).unwrap());
    assert_eq!(ours.on_host().unwrap_err().kind(), ErrorKind::Unsupported);
    ours.write(0, &numbers(world.rank())).unwrap();
    let (send, receive) = (world.isend(ours, peer, 1), world.irecv(theirs, peer, 1));
    let ((ours, _), (mut theirs, _)) = (send.wait().unwrap(), receive.wait().unwrap());
    let mut expected = numbers(peer);
    assert!(theirs.to_vec().unwrap() == expected);
    let (outgoing, mut incoming) = (ours.slice(10..20).unwrap(), theirs.slice_mut(5..).unwrap());
    world.sendrecv(&outgoing, peer, 1, &mut incoming, peer, 1).unwrap();
    expected.copy_within(10..20, 5);
    assert!(theirs.to_vec().unwrap() == expected);

    let kind = gpu.backend().description().managed_memory;
    let mut shared = gpu.device().alloc_kind::<u32>(kind, count).unwrap();
    shared.on_host_mut().unwrap().copy_from_slice(&numbers(world.rank()));
    world.sendrecv(&shared, peer, 2, &mut theirs, peer, 2).unwrap();
    assert!(theirs.to_vec().unwrap() == numbers(peer));
    world.sendrecv(&ours, peer, 2, &mut shared, peer, 2).unwrap();
    assert!(shared.on_host().unwrap() == numbers(peer));
}

fn cuda_slices_are_sent_after_their_queued_work(world: &Communicator, gpu: &Gpu) {
    let (peer, stream) = (1 - world.rank(), gpu.cuda_stream());
    for len in [16, 100_000, 16 * MIB] {
        let source = stream.clone_htod(&pattern(world.rank() as u64, len)).unwrap();
        let [mut ours, mut theirs] = [(); 2].map(|()| stream.alloc_zeros::<u8>(len).unwrap());
        stream.memcpy_dtod(&source, &mut ours).unwrap();
        world.sendrecv(&ours, peer, 1, &mut theirs, peer, 1).unwrap();
        let mut expected = pattern(peer as u64, len);
        expect!(stream.clone_dtoh(&theirs).unwrap() == expected, "a CudaSlice of {len} B");
        world.sendrecv(&ours.slice(8..), peer, 1, &mut theirs.slice_mut(1..), peer, 1).unwrap();
        expected.copy_within(8.., 1);
        expect!(stream.clone_dtoh(&theirs).unwrap() == expected, "a CudaView of {len} B");
    }
}
