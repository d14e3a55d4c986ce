//! Engines under random use, and in the corners that random use does not reach.

use std::collections::BTreeSet;

use rankwire_core::{Envelope, Failure, Fault, Pattern, Route, SendMode};
use rankwire_simulator::{EAGER, Job, Kind, Setup, Wish, for_seeds};

const TO_ONE: Envelope = Envelope { communicator: 0, peer: 1, tag: 0 };
const ANY: Pattern = Pattern { communicator: 0, source: None, tag: None };

fn small_job(seed: u64) -> Job {
    Job::new(seed, Setup::random(seed, 1 + seed as usize % 5))
}

fn send(job: &mut Job, wish: Wish) -> usize {
    job.send(0, TO_ONE, wish, SendMode::default())
}

fn succeeded(job: &Job, post: usize) -> bool {
    job.report(post).is_some_and(|report| report.failure.is_none())
}

#[test]
fn random_traffic_follows_the_model_on_every_route_and_leaks_nothing() {
    let (mut routes, mut failures) = (BTreeSet::new(), BTreeSet::new());
    for_seeds(300, |seed| {
        let mut job = small_job(seed);
        job.churn(1000);
        job.drain();
        job.finalize();
        for report in job.reports() {
            match &report.failure {
                None => routes.insert((report.path.route, report.path.staged)),
                Some(failure) => failures.insert(format!("{failure:?}")),
            };
        }
    });
    if std::env::var_os("SIMULATOR_SEED").is_none() {
        assert_eq!((routes.len(), failures.len()), (11, 6), "{routes:?} {failures:?}");
    }
}

#[test]
fn hundreds_of_ranks_follow_the_model() {
    for_seeds(2, |seed| {
        let mut job = Job::new(seed, Setup::random(seed, 300));
        job.churn(60_000);
        job.drain();
        job.finalize();
    });
}

#[test]
fn ranks_may_finalize_in_the_middle_of_anything() {
    for_seeds(300, |seed| {
        let mut job = small_job(seed);
        job.churn(400);
        job.close(0);
        job.churn(200);
        job.finalize();
        job.churn(50);
        job.check_nothing_is_left();
    });
}

#[test]
fn freed_receives_follow_the_model_and_keep_no_rank_from_finalizing() {
    for_seeds(300, |seed| {
        let ranks = 2 + seed as usize % 4;
        let mut job = Job::new(seed, Setup::random(seed, ranks));
        job.churn(400);
        for rank in 0..ranks {
            job.close_having_freed(rank, |post| post % 4 != 0);
            job.churn(200);
        }
        job.finalize();
    });
}

#[test]
fn a_send_after_the_goodbye_reaches_a_freed_receive_and_no_other() {
    for (source, len) in [(Some(0), 8), (Some(0), 9 * EAGER), (None, 8), (None, 9 * EAGER)] {
        let (mut job, wish) = (Job::new(0, Setup::calm(3, 0)), |len| Wish::new(len, Kind::Host));
        let settle = |job: &mut Job| (0..3000).for_each(|turn| job.progress(turn % 3));
        let [held, freed] = [0, 1].map(|_| job.receive(1, Pattern { source, ..ANY }, wish(len)));
        job.close_having_freed(1, |post| post == freed);
        settle(&mut job);
        assert!(job.engine(0).has_finalized(1) && !job.engine(1).is_closed());
        assert_eq!(job.engine(2).has_finalized(1), source.is_none());
        let sent = [len, 9 * EAGER].map(|len| send(&mut job, wish(len)));
        settle(&mut job);
        job.finalize();
        let posts = [held, freed, sent[0], sent[1]];
        assert_eq!(posts.map(|post| succeeded(&job, post)), [false, true, true, false]);
    }
}

#[test]
fn only_ranks_in_touch_hear_a_goodbye_and_a_knock_gets_one() {
    let mut job = Job::new(0, Setup::calm(3, 0));
    let settle = |job: &mut Job| (0..300).for_each(|turn| job.progress(turn % 3));
    job.close(1);
    settle(&mut job);
    assert!(job.engine(1).is_closed());
    job.engine(0).knock(1);
    settle(&mut job);
    assert_eq!([0, 2].map(|rank| job.engine(rank).finalized_peers()), [1, 0]);
    job.finalize();
}

#[test]
fn a_short_synchronous_send_reaches_a_posted_receive_in_one_trip() {
    let mut job = Job::new(0, Setup::calm(2, 0));
    let wish = Wish::new(8, Kind::Host);
    let receive = job.receive(1, ANY, wish.clone());
    let send = job.send(0, TO_ONE, wish, SendMode { synchronous: true, ..SendMode::default() });
    (0..100).for_each(|_| job.progress(1));
    (0..2).for_each(|rank| job.collect(rank));
    assert!(succeeded(&job, receive) && job.report(send).is_none());
    (0..100).for_each(|_| job.progress(0));
    job.collect(0);
    assert!(succeeded(&job, send));
    job.finalize();
}

#[test]
fn a_dead_rank_ends_every_operation_and_later_calls_fail() {
    for_seeds(200, |seed| {
        let mut job = small_job(seed);
        job.churn(400);
        job.kill(0);
        job.churn(200);
        job.settle();
        job.check_nothing_is_left();
        let late = job.receive(0, ANY, Wish::new(8, Kind::Host));
        let failure = job.report(late).unwrap().failure.as_deref();
        assert_eq!(failure, Some(&Failure::Fault(Fault::PeerLost(0))));
    });
}

#[test]
fn a_dead_rank_fails_only_what_depends_on_it() {
    let mut failures = 0;
    for_seeds(400, |seed| {
        let mut job = Job::new(seed, Setup::random(seed, 4));
        job.churn(500);
        job.lose(1);
        job.churn(300);
        job.drain();
        assert!([0, 2, 3].iter().all(|&rank| job.engine(rank).fault().is_none()));
        let lost = Failure::Fault(Fault::PeerLost(1));
        failures += job.reports().filter(|it| it.failure.as_deref() == Some(&lost)).count();
    });
    assert!(failures > 0);
}

#[test]
fn damaged_frames_give_faults_and_never_a_panic_or_a_stray_write() {
    let mut faults = 0;
    for_seeds(1000, |seed| {
        let mut job = Job::new(seed, Setup { damage: 0.02, ..Setup::random(seed, 2) });
        job.churn(400);
        job.settle();
        faults += job.abort();
    });
    assert!(faults > 0);
}

#[test]
fn one_sender_may_use_most_of_a_receivers_room_and_then_another_may() {
    let mut setup = Setup::calm(64, 0);
    setup.config.eager_room = 1 << 20;
    let mut job = Job::new(0, setup);
    for sender in [0, 2] {
        // Each is a blocking send, and together they take three quarters of the room.
        for _ in 0..9_800 {
            let sent = job.send(sender, TO_ONE, Wish::new(8, Kind::Host), SendMode::default());
            if job.report(sent).is_none() {
                job.settle();
            }
            assert!(succeeded(&job, sent));
        }
        job.drain();
    }
}

#[test]
fn a_send_that_found_no_room_ends_once_another_senders_messages_are_received() {
    let mut setup = Setup::calm(3, 0);
    setup.config.eager_room = 16 << 10;
    let mut job = Job::new(0, setup);
    (0..100).for_each(|_| _ = send(&mut job, Wish::new(100, Kind::Host)));
    job.settle();
    let late = job.send(2, TO_ONE, Wish::new(EAGER, Kind::Host), SendMode::default());
    job.settle();
    assert_eq!(job.engine(2).unfinished_sends().collect::<Vec<_>>(), [(TO_ONE, true)]);
    for _ in 0..100 {
        job.receive(1, Pattern { source: Some(0), ..ANY }, Wish::new(100, Kind::Host));
    }
    job.settle();
    assert!(succeeded(&job, late));
    job.drain();
}

#[test]
fn serials_wrap() {
    let mut job = Job::new(0, Setup::calm(2, 2));
    for n in 0..70_000 {
        let kind = if n % 7 == 0 { Kind::Device } else { Kind::Host };
        let sent = send(&mut job, Wish { gated: n % 3 == 0, ..Wish::new(8, kind) });
        let received = job.receive(1, ANY, Wish::new(8, Kind::Host));
        job.open_gate(sent, false);
        job.settle();
        assert!(succeeded(&job, received));
    }
    job.drain();
}

#[test]
fn lanes_wrap_past_a_fragment_that_straggles() {
    let mut setup = Setup { has_stragglers: true, ..Setup::calm(2, 0) };
    setup.network.bulk = 1;
    let mut job = Job::new(0, setup);
    send(&mut job, Wish::new(70_000, Kind::Host));
    let received = job.receive(1, ANY, Wish::new(70_000, Kind::Host));
    job.settle();
    assert!(succeeded(&job, received));
}

#[test]
fn messages_above_four_gibibytes_arrive_whole_on_every_route() {
    use {Kind::*, Route::*};
    let cases = [
        (0, isize::MAX as usize, Host, Host, Direct),
        (0, 1 << 30, Host, Host, Direct),
        (0, 1 << 30, Device, Host, Direct),
        (0, 1 << 30, Host, Device, Staged),
        (2, 1 << 30, Host, Host, Cooperative),
        (2, 1 << 30, Device, Device, Ipc),
    ];
    for (node_size, bulk, from, to, route) in cases {
        let mut setup = Setup { delay: 0.3, ..Setup::calm(2, node_size) };
        (setup.network.bulk, setup.config.chunk) = (bulk, 1 << 20);
        let mut job = Job::new(0, setup);
        let huge = |kind| Wish { is_hollow: true, ..Wish::new((9 << 30) + 12_345, kind) };
        send(&mut job, huge(from));
        let received = job.receive(1, ANY, huge(to));
        job.settle();
        assert!(succeeded(&job, received));
        assert_eq!(job.report(received).unwrap().path.route, route);
        job.drain();
    }
}

#[test]
fn a_flood_of_small_sends_stays_within_the_receivers_credit() {
    let mut setup = Setup::calm(2, 0);
    setup.config.eager_room = 16 << 10;
    let mut job = Job::new(0, setup);
    let other = Envelope { communicator: 1, ..TO_ONE };
    for _ in 0..2000 {
        // Each tiny message comes just after a large buffer has been freed for reuse.
        job.send(0, other, Wish::new(EAGER, Kind::Host), SendMode::default());
        job.settle();
        job.receive(1, Pattern { communicator: 1, ..ANY }, Wish::new(EAGER, Kind::Host));
        send(&mut job, Wish::new(1, Kind::Host));
        job.settle();
    }
    assert!(job.engine(1).holdings().buffered_bytes <= 16 << 10);
    assert_eq!(job.engine(1).unexpected_messages().count(), 2000);
    assert!(job.engine(0).unfinished_sends().count() > 1500);
    job.drain();
}

#[test]
fn one_unreceived_message_too_many_is_a_fault_that_names_the_limit() {
    let mut setup = Setup::calm(2, 0);
    setup.config.max_unexpected = 100;
    let mut job = Job::new(0, setup);
    (0..100).for_each(|_| _ = send(&mut job, Wish::new(8, Kind::Host)));
    job.settle();
    assert_eq!(job.engine(1).fault(), None);
    job.expect_faults();
    send(&mut job, Wish::new(8, Kind::Host));
    job.settle();
    let late = job.receive(1, ANY, Wish::new(8, Kind::Host));
    let text = format!("{:?}", job.report(late).unwrap().failure);
    assert!(
        text.contains("more than 100 messages wait for a receive, the last from rank 0"),
        "{text}"
    );
}

#[test]
fn small_sends_end_without_a_receive_from_any_memory() {
    for (node_size, kind) in
        [(0, Kind::Host), (0, Kind::Device), (2, Kind::Host), (2, Kind::Device)]
    {
        let mut job = Job::new(0, Setup::calm(2, node_size));
        let sent = send(&mut job, Wish::new(EAGER, kind));
        job.settle();
        assert!(succeeded(&job, sent), "{node_size} {kind:?}");
    }
}

#[test]
fn shutting_down_early_ends_what_is_pending() {
    let mut job = Job::new(0, Setup::calm(2, 0));
    let sent = send(&mut job, Wish { gated: true, ..Wish::new(5000, Kind::Device) });
    job.close(0);
    job.engine(0).shut_down();
    job.open_gate(sent, false);
    job.collect(0);
    assert_eq!(job.report(sent).unwrap().failure.as_deref(), Some(&Failure::Finalized));
}

#[test]
fn one_sided_operations_follow_the_model() {
    for_seeds(150, |seed| {
        let mut setup = Setup { gpu_failure: 0.0, ..Setup::random(seed, 3) };
        setup.config.max_pending = 1 << 22;
        Job::new(seed, setup).use_window(6);
    });
}

#[test]
fn peers_that_are_added_while_running_follow_the_model() {
    for_seeds(20, |seed| {
        let mut job = Job::new(seed, Setup { adds_peers: true, ..Setup::random(seed, 3) });
        job.churn(1000);
        job.drain();
        job.finalize();
    });
}
