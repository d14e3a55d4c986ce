//! Offers of host memory, plain and shared.

use std::time::Duration;

use netmod_shm::{Config, SharedBuffer};
use rankwire_core::{Offer, Route, Token, Transport};
use transport_conformance::pattern;

use crate::filter::{self, DENY};
use crate::job::{Case, Rank, Span, cases, lend};

const LONG: usize = (5 << 20) + 1;

pub fn cases() -> Vec<Case> {
    let anywhere = cases![2;
        offers_of_many_sizes_arrive_whole,
        a_shorter_receive_takes_only_the_first_bytes,
        either_end_finishes_alone,
        a_declined_offer_ends_with_a_reason,
        either_withdrawal_or_answer_wins_and_never_both,
        open_offers_are_bounded_and_their_slots_come_back,
        a_dropped_receiver_is_written_no_more,
    ];
    let needs_kernel = cases![2;
        one_end_copies_all_when_the_other_is_denied_midway,
        a_death_in_mid_copy_is_a_lost_peer,
    ];
    let processes = cases![2;
        a_denial_of_both_ends_is_a_reason_and_is_remembered,
        the_switch_at_either_end_stops_copies_both_ways,
        shared_buffers_need_no_system_call,
        a_freed_shared_buffer_holds_no_memory_though_a_peer_mapped_it,
    ];
    let alone = cases![1; a_rank_can_offer_to_itself, absurd_shared_buffers_are_errors];
    let populating = cases![2; a_first_copy_into_a_peers_buffer_does_not_fault_on_each_page];
    let populating =
        populating.into_iter().map(|it| Case { is_skipped: !kernel_populates(), ..it });
    let processes = processes.into_iter().chain(populating);
    let is_skipped = !kernel_allows_copies();
    let across = anywhere.iter().cloned().chain(needs_kernel).map(|it| Case { is_skipped, ..it });
    across.chain(anywhere.clone().map(Case::threads)).chain(processes).chain(alone).collect()
}

/// Whether no filter denies the call, and Yama lets a process name who may make it.
fn kernel_allows_copies() -> bool {
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let nothing = std::ptr::null();
    // SAFETY: no range is given.
    let status = unsafe { libc::process_vm_readv(libc::getpid(), nothing, 0, nothing, 0, 0) };
    status == 0 && !yama.starts_with(['2', '3'])
}

fn kernel_populates() -> bool {
    // SAFETY: no range is given.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, libc::MADV_POPULATE_READ) == 0 }
}

fn page_faults() -> usize {
    // SAFETY: all zeros is a value of this plain struct, which the call fills.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt as usize
    }
}

fn filter_copies(action: u32) {
    filter::install([libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], action);
}

/// The pattern at the sender and zeros at the receiver.
fn buffer(rank: &Rank, from: usize, len: usize) -> Span {
    lend(if rank.rank == from { pattern(len as u64, len) } else { vec![0; len] }.leak())
}

fn shared(like: Span) -> Span {
    let buffer = Box::leak(Box::new(SharedBuffer::new(like.len() + 100).unwrap()));
    buffer[100..].copy_from_slice(like.bytes());
    lend(&mut buffer[100..])
}

fn check(span: &Span) {
    assert!(span.bytes() == pattern(span.len() as u64, span.len()), "{} bytes differ", span.len());
}

fn transfer_and_check(rank: &mut Rank, from: usize, spans: &[Span]) {
    assert_eq!(rank.transfer(from, spans), vec![Ok(Route::Cooperative); spans.len()]);
    spans.iter().for_each(check);
}

fn offers_of_many_sizes_arrive_whole(rank: &mut Rank) {
    rank.connect(&Config::default());
    let sizes = [1, 4095, 4097, 65536, (512 << 10) + 1, 1 << 20, LONG];
    for from in 0..2 {
        let together = sizes.map(|len| buffer(rank, from, len));
        transfer_and_check(rank, from, &together);
        for len in sizes {
            transfer_and_check(rank, from, &[buffer(rank, from, len)]);
        }
    }
}

fn a_shorter_receive_takes_only_the_first_bytes(rank: &mut Rank) {
    rank.connect(&Config::default());
    let whole = buffer(rank, 0, LONG);
    let span = if rank.rank == 0 { whole } else { whole.part(0, 700_001) };
    assert_eq!(rank.transfer(0, &[span]), [Ok(Route::Cooperative)]);
    assert!(whole.bytes()[..700_001] == pattern(LONG as u64, 700_001));
    assert!(rank.rank == 0 || whole.bytes()[700_001..] == vec![0; LONG - 700_001]);
    rank.expect_refusal(1, span, "shorter");
}

fn either_end_finishes_alone(rank: &mut Rank) {
    rank.connect(&Config::default());
    for worker in 0..2 {
        let span = buffer(rank, 0, LONG);
        rank.start(0, &[span]);
        let early = (rank.rank == worker).then(|| rank.verdict(0));
        rank.barrier();
        check(&span);
        assert_eq!(early.unwrap_or_else(|| rank.verdict(0)), Ok(Route::Cooperative));
    }
}

fn a_declined_offer_ends_with_a_reason(rank: &mut Rank) {
    rank.connect(&Config::default());
    if rank.rank == 0 {
        let span = buffer(rank, 0, 100);
        let offer = rank.shm().offer(1, span.into(), Token(7)).unwrap();
        rank.swap(&[offer.0]);
        assert!(rank.verdict(7).unwrap_err().0.contains("turned the offer down"));
        assert!(!rank.shm().withdraw(offer));
    } else {
        let offer = Offer(rank.swap(&[])[0]);
        std::thread::sleep(Duration::from_millis(20));
        rank.shm().decline(0, offer);
    }
}

fn either_withdrawal_or_answer_wins_and_never_both(rank: &mut Rank) {
    rank.connect(&Config::default());
    let span = buffer(rank, 0, 100);
    let mut random = fastrand::Rng::with_seed(rank.rank as u64);
    let mut previous = Offer(0);
    for _ in 0..40 {
        let mut offers = Vec::new();
        if rank.rank == 0 {
            offers
                .extend((0..200).map(|at| rank.shm().offer(1, span.into(), Token(at)).unwrap().0));
        }
        offers.extend(rank.swap(&offers));
        let mut order: Vec<u64> = (0..200).collect();
        random.shuffle(&mut order);
        let mut won = vec![0; 200];
        for token in order {
            let offer = Offer(offers[token as usize]);
            won[token as usize] = u64::from(match rank.rank {
                0 => rank.shm().withdraw(offer),
                _ => rank.shm().accept(0, offer, span.into(), Token(token)).is_ok(),
            });
        }
        let theirs = rank.swap(&won);
        assert!(won.iter().zip(&theirs).all(|(own, other)| own + other == 1), "{won:?} {theirs:?}");
        let accepted = if rank.rank == 0 { theirs } else { won };
        for token in (0..200).filter(|&token| accepted[token as usize] == 1) {
            assert_eq!(rank.verdict(token), Ok(Route::Cooperative));
        }
        assert!(rank.events.verdicts.is_empty(), "a withdrawn offer had an event");
        assert!(
            rank.shm().accept(0, previous, span.into(), Token(0)).is_err(),
            "an old offer is open"
        );
        previous = Offer(offers[0]);
        rank.barrier();
    }
}

fn open_offers_are_bounded_and_their_slots_come_back(rank: &mut Rank) {
    rank.connect(&Config::default());
    let all = buffer(rank, 0, 1100);
    let spans: Vec<_> = (0..all.len()).map(|at| all.part(at, 1)).collect();
    for _ in 0..3 {
        let verdicts = rank.transfer(0, &spans);
        assert_eq!(verdicts.iter().position(Result::is_err), Some(1024));
        assert!(rank.rank == 1 || verdicts[1024].unwrap_err().0.contains("too many"));
    }
}

fn a_dropped_receiver_is_written_no_more(rank: &mut Rank) {
    rank.connect(&Config::default());
    let span = buffer(rank, 0, LONG);
    rank.start(0, &[span]);
    rank.poll().unwrap();
    rank.barrier();
    if rank.rank == 1 {
        rank.transport = None;
    }
    let at_drop = span.bytes().to_vec();
    rank.barrier();
    assert!(rank.rank == 1 || rank.verdict(0).unwrap_err().0.contains("closed"));
    rank.barrier();
    assert!(span.bytes() == at_drop);
}

fn one_end_copies_all_when_the_other_is_denied_midway(rank: &mut Rank) {
    rank.connect(&Config::default());
    let span = buffer(rank, 0, LONG);
    rank.start(0, &[span]);
    if rank.rank == 0 {
        rank.poll().unwrap();
        filter_copies(DENY);
        rank.poll().unwrap();
    }
    rank.barrier();
    assert_eq!(rank.verdict(0), Ok(Route::Cooperative));
    check(&span);
    for from in 0..2 {
        transfer_and_check(rank, from, &[buffer(rank, from, LONG)]);
    }
}

fn a_death_in_mid_copy_is_a_lost_peer(rank: &mut Rank) {
    rank.connect(&Config::default());
    let span = buffer(rank, 0, LONG);
    rank.start(0, &[span]);
    if rank.rank == 1 {
        rank.poll().unwrap();
        std::process::exit(0);
    }
    std::thread::sleep(Duration::from_millis(200));
    rank.wait("the death is seen", |rank| rank.events.lost == [1]);
    let verdict = rank.verdict(0);
    assert!(verdict.is_err_and(|reason| reason.0.contains("closed")), "{verdict:?}");
}

fn a_denial_of_both_ends_is_a_reason_and_is_remembered(rank: &mut Rank) {
    filter_copies(DENY);
    rank.connect(&Config::default());
    rank.expect_refusal(0, buffer(rank, 0, LONG), "kernel forbids");
    filter_copies(libc::SECCOMP_RET_KILL_PROCESS);
    for from in 0..2 {
        rank.expect_refusal(from, buffer(rank, from, LONG), "kernel forbids");
    }
}

fn the_switch_at_either_end_stops_copies_both_ways(rank: &mut Rank) {
    filter_copies(libc::SECCOMP_RET_KILL_PROCESS);
    rank.connect(&Config { cross_process_copy: rank.rank == 0, ..Config::default() });
    for from in 0..2 {
        rank.expect_refusal(from, buffer(rank, from, LONG), "switched off");
    }
}

fn shared_buffers_need_no_system_call(rank: &mut Rank) {
    filter_copies(DENY);
    rank.connect(&Config::default());
    for (from, owner) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let span = buffer(rank, from, LONG);
        let span = if rank.rank == owner { shared(span) } else { span };
        transfer_and_check(rank, from, &[span]);
    }
    // More buffers than a rank keeps mapped.
    let many: Vec<_> = (1..=700).map(|len| shared(buffer(rank, 0, len))).collect();
    transfer_and_check(rank, 0, &many);
}

fn a_first_copy_into_a_peers_buffer_does_not_fault_on_each_page(rank: &mut Rank) {
    rank.connect(&Config::default());
    let (span, before) = (shared(buffer(rank, 0, LONG)), page_faults());
    rank.start(0, &[span]);
    // The receiver does not poll, so the sender copies it all.
    let early = (rank.rank == 0).then(|| (rank.verdict(0), page_faults() - before));
    rank.barrier();
    let (verdict, faults) = early.unwrap_or_else(|| (rank.verdict(0), 0));
    assert_eq!(verdict, Ok(Route::Cooperative));
    assert!(faults < LONG / 4096 / 2, "{faults} page faults");
    check(&span);
}

/// The bytes that back this process's and its peers' shared buffers.
fn arena_bytes() -> u64 {
    use std::os::unix::fs::MetadataExt;
    let paths = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_arena = |path: &std::path::PathBuf| {
        std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("rankwire-buffers"))
    };
    paths.filter(is_arena).map(|path| std::fs::metadata(path).unwrap().blocks() * 512).sum()
}

fn a_freed_shared_buffer_holds_no_memory_though_a_peer_mapped_it(rank: &mut Rank) {
    filter_copies(libc::SECCOMP_RET_KILL_PROCESS);
    rank.connect(&Config::default());
    for round in 0..4 {
        let mut buffer = SharedBuffer::new(LONG).unwrap();
        assert!(*buffer == vec![0; LONG]);
        if rank.rank == 0 {
            buffer.copy_from_slice(&pattern(round, LONG));
        }
        // SAFETY: the buffer outlives the transfer.
        let span = unsafe { Span::new(buffer.address(), LONG, false, gpu_attr::Attributes::HOST) };
        assert_eq!(rank.transfer(0, &[span]), [Ok(Route::Cooperative)]);
        assert!(*buffer == pattern(round, LONG));
        assert!(arena_bytes() >= LONG as u64);
        drop(buffer);
        rank.barrier();
        assert_eq!(arena_bytes(), 0);
        rank.barrier();
    }
}

fn a_rank_can_offer_to_itself(rank: &mut Rank) {
    rank.connect(&Config::default());
    let (from, into) = (buffer(rank, 0, LONG), buffer(rank, 1, LONG));
    let offer = rank.shm().offer(0, from.into(), Token(0)).unwrap();
    rank.shm().accept(0, offer, into.into(), Token(1)).unwrap();
    assert_eq!([rank.verdict(0), rank.verdict(1)], [Ok(Route::Cooperative); 2]);
    check(&into);
}

fn absurd_shared_buffers_are_errors(_: &mut Rank) {
    assert!(SharedBuffer::new(0).unwrap().is_empty());
    for len in [1 << 50, usize::MAX] {
        assert!(SharedBuffer::new(len).unwrap_err().to_string().contains("ask for less"));
    }
}
