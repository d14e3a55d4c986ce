//! Start-up, large nodes, and the ends of ranks.

use std::time::{Duration, Instant};

use netmod_shm::{Config, Endpoint};
use rankwire_core::{Fault, Posted, Transport};
use rustix::process::{Resource, Rlimit};
use transport_conformance::pattern;

use crate::filter;
use crate::job::{Case, Events, Rank, cases};

pub fn cases() -> Vec<Case> {
    let alone = cases![1;
        unusable_addresses_are_errors_that_name_the_rank,
        ranks_that_disagree_on_the_node_get_an_error,
        a_limit_on_file_size_is_an_error_and_no_signal,
        bad_packets_are_errors,
        too_many_ranks_on_a_node_are_refused,
        ranks_that_are_not_neighbours_in_the_job_find_each_other,
    ];
    let pairs = cases![2;
        a_dead_peer_is_noticed_by_polling_after_its_packets,
        a_dead_peer_wakes_a_sleeper,
        a_dead_peer_is_noticed_without_a_pidfd,
        a_peer_lives_on_after_its_main_thread,
        a_founder_that_dies_before_connecting_is_lost,
        a_peer_that_closes_in_order_is_not_lost,
        a_peer_that_closes_before_the_founder_connects_is_not_lost,
    ];
    let [panics] = cases![2; a_rank_that_unwinds_is_lost];
    let [flood] = cases![12; more_senders_than_lanes_keep_their_order];
    let [crowd] = cases![256; a_large_node_fits_the_usual_descriptor_limit];
    let [far] = cases![40; a_dead_peer_wakes_even_those_that_do_not_watch_it];
    let [survivors] = cases![3; the_others_go_on_after_a_death];
    let [torn] = cases![10; deaths_inside_writes_to_the_common_ring_cost_only_their_records];
    let others = [survivors, torn, panics.threads(), flood.clone().threads(), flood, crowd, far];
    [&alone[..], &pairs, &others].concat()
}

fn open(rank: usize, size: usize) -> Endpoint {
    Endpoint::open(rank, size, &Config::default()).unwrap()
}

/// Ends the process as a crash does, with no destructor run.
fn die() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}

fn await_fault(rank: &mut Rank, may_sleep: bool) -> Fault {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        assert!(Instant::now() < deadline, "no fault came");
        match rank.poll() {
            Err(fault) => return fault,
            Ok(_) if !rank.events.lost.is_empty() => return Fault::PeerLost(rank.events.lost[0]),
            Ok(false) if may_sleep => rank.sleep(),
            Ok(_) => std::thread::yield_now(),
        }
    }
}

fn unusable_addresses_are_errors_that_name_the_rank(_: &mut Rank) {
    let good = open(1, 2).address();
    let mut far = good.clone();
    far[5] ^= 1;
    assert!(open(0, 2).reaches(&good));
    for bad in [far, Vec::new(), good[1..].to_vec(), [&good[..], &[0]].concat()] {
        let endpoint = open(0, 2);
        assert!(!endpoint.reaches(&bad));
        let fault = endpoint.connect(&[None, Some(bad)]).err().expect("an error");
        assert!(fault.to_string().contains("rank 1"), "{fault}");
    }
    assert!(open(0, 2).connect(&[None]).is_err());
    assert!(Endpoint::open(2, 2, &Config::default()).is_err());
}

fn ranks_that_disagree_on_the_node_get_an_error(_: &mut Rank) {
    let [first, second, third] = [0, 1, 2].map(|rank| open(rank, 3));
    let mut addresses = [&first, &second, &third].map(|it| Some(it.address()));
    let _founder = first.connect(&addresses).unwrap();
    addresses[2] = None;
    let fault = second.connect(&addresses).err().expect("an error");
    assert!(fault.to_string().contains("disagree"), "{fault}");
}

fn a_limit_on_file_size_is_an_error_and_no_signal(_: &mut Rank) {
    let limit = Rlimit { current: Some(4096), ..rustix::process::getrlimit(Resource::Fsize) };
    rustix::process::setrlimit(Resource::Fsize, limit).unwrap();
    let fault = open(0, 1).connect(&[None]).err().expect("an error");
    assert!(fault.to_string().contains("ulimit -f"), "{fault}");
    assert!(netmod_shm::SharedBuffer::new(1 << 20).is_err());
}

fn too_many_ranks_on_a_node_are_refused(_: &mut Rank) {
    let addresses = vec![Some(open(1, 4097).address()); 4097];
    let fault = open(0, 4097).connect(&addresses).err().expect("an error");
    assert!(fault.to_string().contains("4097 ranks on one node; run at most 4096"), "{fault}");
}

fn bad_packets_are_errors(_: &mut Rank) {
    let mut transport = open(0, 2).connect(&[None, None]).unwrap();
    let too_long = vec![0; transport.limits().eager + 1];
    assert!(transport.send_packet(0, &[], &too_long).is_err());
    assert!(transport.send_packet(0, &too_long[..65], &[]).is_err());
    assert!(transport.send_packet(1, &[], &[]).is_err());
    assert!(transport.send_packet(2, &[], &[]).is_err());
}

fn ranks_that_are_not_neighbours_in_the_job_find_each_other(_: &mut Rank) {
    let (low, high) = (open(1, 5), open(4, 5));
    let addresses = [None, Some(low.address()), None, None, Some(high.address())];
    let mut high = high.connect(&addresses).unwrap();
    assert_eq!(high.send_packet(1, b"too ", b"soon"), Ok(Posted::Busy));
    let mut low = low.connect(&addresses).unwrap();
    let mut events = Events::default();
    assert_eq!(high.poll(&mut events), Ok(true));
    assert_eq!(high.send_packet(1, b"in ", b"time"), Ok(Posted::Taken));
    low.poll(&mut events).unwrap();
    assert_eq!(events.packets, [(4, b"in time".to_vec())]);
}

fn a_dead_peer_is_noticed_by_polling_after_its_packets(rank: &mut Rank) {
    rank.connect(&Config::default());
    if rank.rank == 1 {
        (0..400).for_each(|_| rank.send(0, b"last words"));
        die();
    }
    std::thread::sleep(Duration::from_millis(100));
    rank.sleep();
    assert_eq!(await_fault(rank, false), Fault::PeerLost(1));
    assert_eq!(rank.events.packets.len(), 400);
}

fn the_others_go_on_after_a_death(rank: &mut Rank) {
    rank.connect(&Config::default());
    rank.barrier();
    if rank.rank == 2 {
        die();
    }
    assert_eq!(await_fault(rank, true), Fault::PeerLost(2));
    // More than its inbox holds.
    (0..5000).for_each(|_| rank.send(2, b"anyone?"));
    rank.send(1 - rank.rank, b"still here");
    rank.wait("the other survivor speaks", |rank| !rank.events.packets.is_empty());
    assert_eq!(rank.events.packets, [(1 - rank.rank, b"still here".to_vec())]);
}

/// Sends a packet whose bytes cannot be read, and dies at the fault, with its place in the ring reserved.
fn die_inside_a_write(rank: &mut Rank, len: usize) -> ! {
    extern "C" fn at_fault(_: i32) {
        die()
    }
    let (access, flags) = (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the first read of the mapping ends the process.
    let payload = unsafe {
        libc::signal(libc::SIGSEGV, at_fault as *const () as libc::sighandler_t);
        let start = libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0);
        std::slice::from_raw_parts(start.cast(), len)
    };
    // Other senders may have filled the ring, so this waits for room.
    rank.send(0, payload);
    panic!("the packet was taken without being read");
}

fn deaths_inside_writes_to_the_common_ring_cost_only_their_records(rank: &mut Rank) {
    // Too few for a lane, and together more than the ring holds.
    const PACKETS: u64 = 40;
    let packet = |sender: usize, number: u64| {
        pattern(sender as u64 * PACKETS + number, [8, 57, 300, 5000][number as usize % 4])
    };
    rank.connect(&Config::default());
    let me = rank.rank;
    match me {
        0 => {}
        1..=3 => {
            rank.send(0, b"whole");
            die_inside_a_write(rank, [20, 3000, 700][me - 1]);
        }
        _ => {
            rank.wait("a death is known", |rank| !rank.events.lost.is_empty());
            return (0..PACKETS).for_each(|number| rank.send(0, &packet(me, number)));
        }
    }
    rank.wait("all packets come", |rank| rank.events.packets.len() == 3 + 6 * PACKETS as usize);
    for sender in 4..10 {
        let came = rank.events.packets.iter().filter(|it| it.0 == sender).map(|it| it.1.clone());
        assert!(came.eq((0..PACKETS).map(|number| packet(sender, number))), "from {sender}");
    }
}

fn a_dead_peer_wakes_a_sleeper(rank: &mut Rank) {
    rank.connect(&Config::default());
    if rank.rank == 0 {
        std::thread::sleep(Duration::from_millis(50));
        die();
    }
    assert_eq!(await_fault(rank, true), Fault::PeerLost(0));
}

fn a_dead_peer_wakes_even_those_that_do_not_watch_it(rank: &mut Rank) {
    rank.connect(&Config::default());
    rank.barrier();
    if rank.rank == 20 {
        std::thread::sleep(Duration::from_millis(50));
        die();
    }
    assert_eq!(await_fault(rank, true), Fault::PeerLost(20));
}

fn a_dead_peer_is_noticed_without_a_pidfd(rank: &mut Rank) {
    filter::install([libc::SYS_pidfd_open, libc::SYS_pidfd_getfd], filter::DENY);
    rank.connect(&Config::default());
    poll_for_a_while(rank);
    rank.barrier();
    if rank.rank == 1 {
        die();
    }
    assert_eq!(await_fault(rank, false), Fault::PeerLost(1));
}

fn a_peer_lives_on_after_its_main_thread(rank: &mut Rank) {
    filter::install([libc::SYS_pidfd_open, libc::SYS_pidfd_getfd], filter::DENY);
    rank.connect(&Config::default());
    rank.barrier();
    if rank.rank == 1 {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                rank.barrier();
                die()
            });
            // SAFETY: it ends this thread alone, and the main thread's stack is never freed.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
    }
    poll_for_a_while(rank);
    rank.barrier();
    assert_eq!(await_fault(rank, false), Fault::PeerLost(1));
}

fn a_founder_that_dies_before_connecting_is_lost(rank: &mut Rank) {
    let endpoint = open(rank.rank, 2);
    let addresses: Vec<_> = rank.gather(&endpoint.address()).into_iter().map(Some).collect();
    if rank.rank == 0 {
        die();
    }
    rank.transport = Some(endpoint.connect(&addresses).unwrap());
    assert_eq!(await_fault(rank, false), Fault::PeerLost(0));
}

fn poll_for_a_while(rank: &mut Rank) {
    for _ in 0..200 {
        std::thread::sleep(Duration::from_millis(1));
        rank.poll().unwrap();
    }
}

fn a_peer_that_closes_in_order_is_not_lost(rank: &mut Rank) {
    rank.connect(&Config::default());
    if rank.rank == 1 {
        return rank.send(0, b"farewell");
    }
    // More than its inbox holds, to a peer that will never read them.
    (0..5000).for_each(|_| rank.send(1, b"anyone?"));
    poll_for_a_while(rank);
    assert_eq!(rank.events.packets, [(1, b"farewell".to_vec())]);
}

fn a_peer_that_closes_before_the_founder_connects_is_not_lost(rank: &mut Rank) {
    let endpoint = open(rank.rank, 2);
    let addresses: Vec<_> = rank.gather(&endpoint.address()).into_iter().map(Some).collect();
    if rank.rank == 1 {
        return drop(endpoint.connect(&addresses).unwrap());
    }
    std::thread::sleep(Duration::from_millis(50));
    rank.transport = Some(endpoint.connect(&addresses).unwrap());
    poll_for_a_while(rank);
}

fn a_rank_that_unwinds_is_lost(rank: &mut Rank) {
    rank.connect(&Config::default());
    if rank.rank == 0 {
        return assert_eq!(await_fault(rank, true), Fault::PeerLost(1));
    }
    let transport = rank.transport.take();
    let unwinds = std::thread::spawn(move || {
        let _held = transport;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(unwinds.join().is_err());
}

fn more_senders_than_lanes_keep_their_order(rank: &mut Rank) {
    const PACKETS: u64 = 2000;
    let packet = |sender: usize, number: u64| {
        let len = [0, 8, 56, 57, 300, 5000][fastrand::Rng::with_seed(number).usize(..6)];
        [&number.to_ne_bytes()[..], &vec![sender as u8 ^ number as u8; len]].concat()
    };
    rank.connect(&Config::default());
    if rank.rank != 0 {
        let sender = rank.rank;
        return (0..PACKETS).for_each(|number| rank.send(0, &packet(sender, number)));
    }
    let mut next = vec![0; rank.size];
    rank.wait("all packets come", |rank| {
        for (sender, bytes) in rank.events.packets.drain(..) {
            assert!(bytes == packet(sender, next[sender]), "packet {} of {sender}", next[sender]);
            next[sender] += 1;
        }
        next[1..].iter().all(|&count| count == PACKETS)
    });
}

fn a_large_node_fits_the_usual_descriptor_limit(rank: &mut Rank) {
    let limit = Rlimit { current: Some(1024), maximum: Some(1024) };
    rustix::process::setrlimit(Resource::Nofile, limit).unwrap();
    rank.connect(&Config::default());
    let (me, size) = (rank.rank, rank.size);
    let hops = [1, 7, 100];
    hops.iter().for_each(|hop| rank.send((me + hop) % size, &pattern(me as u64, 100)));
    rank.wait("all packets come", |rank| rank.events.packets.len() == hops.len());
    for (sender, bytes) in &rank.events.packets {
        assert!(hops.contains(&((me + size - sender) % size)));
        assert_eq!(*bytes, pattern(*sender as u64, 100));
    }
    rank.barrier();
}
