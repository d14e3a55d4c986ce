//! The API on ranks that are threads. The multi-process suite covers transports and GPU memory.

use std::time::Duration;

use rankwire::collective::{InPlace, Op};
use rankwire::layout::Layout;
use rankwire::{
    Communicator, ErrorKind, Pending, Result, Source, Tag, local, test_any, wait_all, wait_any,
};

fn on(size: usize, body: impl Fn(Communicator) -> Result<()> + Sync) {
    local(size, body).unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn messages_of_every_size_cross_both_ways() {
    on(2, |world| {
        let other = 1 - world.rank();
        for len in [0, 1, 4096, 100_000, 5 << 20] {
            let (mine, mut theirs) = (vec![world.rank() as u8; len], vec![9_u8; len]);
            let status = world.sendrecv(&mine, other, 3, &mut theirs, Source::Any, Tag::Any)?;
            assert_eq!((status.peer(), status.tag(), status.bytes()), (other, 3, len));
            assert_eq!(theirs, vec![other as u8; len]);
        }
        world.barrier()
    });
}

#[test]
fn an_array_stays_put_while_its_request_moves() {
    on(1, |world| {
        let mut requests = vec![world.irecv([0_u64; 4], 0, 1), world.irecv([0; 4], 0, 2)];
        requests.reserve(1000);
        world.send(&[2_u64; 4], 0, 2)?;
        assert_eq!(wait_any(&mut requests), Some(1));
        world.send(&[1_u64; 4], 0, 1)?;
        wait_all(&mut requests);
        for (request, value) in requests.into_iter().zip(1..) {
            assert_eq!(request.wait()?.0, [value; 4]);
        }
        Ok(())
    });
}

#[test]
fn a_request_drops_its_buffer_once_however_it_ends() {
    on(1, |world| {
        let shared = std::sync::Arc::new([5_u8; 4]);
        let boxed = || (world.irecv(Box::new([0_u8; 4]), 0, 0), world.isend(shared.clone(), 0, 0));
        let (receive, send) = boxed();
        assert_eq!((*receive.wait()?.0, *send.wait()?.0), ([5; 4], [5; 4]));
        drop(boxed());
        drop(world.isend(shared.clone(), 1, 0));
        assert_eq!(std::sync::Arc::strong_count(&shared), 1);
        Ok(())
    });
}

#[test]
fn a_task_is_woken_by_a_late_message() {
    on(2, |world| {
        if world.rank() == 0 {
            std::thread::sleep(Duration::from_millis(50));
            world.send("late", 1, 0)?;
            std::thread::sleep(Duration::from_millis(50));
            return world.send("later", 1, 0).map(drop);
        }
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            assert_eq!(&world.irecv([0_u8; 4], 0, 0).await?.0, b"late");
            let message = world.matched_probe_async(Source::Any, 0).await?;
            let room = vec![0_u8; message.probed().bytes()];
            assert_eq!(message.irecv(room).await?.0, b"later");
            Ok(())
        })
    });
}

#[test]
fn a_dropped_send_arrives_while_its_rank_makes_no_call() {
    let heard = std::sync::Barrier::new(2);
    on(2, |world| {
        if world.rank() == 0 {
            (0..200).for_each(|_| drop(world.isend(vec![7_u8; 30_000], 1, 0)));
        } else {
            for _ in 0..200 {
                assert_eq!(world.recv_bytes(0, 0)?, vec![7_u8; 30_000]);
            }
        }
        heard.wait();
        Ok(())
    });
}

#[test]
fn a_message_that_is_no_whole_number_of_elements_stays_to_be_received() {
    on(1, |world| {
        world.send("seven b", 0, 0)?;
        assert_eq!(world.recv_vec::<u32>(0, 0).unwrap_err().kind(), ErrorKind::Mismatch);
        assert_eq!(world.recv_bytes(0, 0)?, "seven b");
        Ok(())
    });
}

#[test]
fn receives_that_nobody_is_left_to_answer_fail() {
    on(2, |world| {
        for source in [Source::Rank(1), Source::Any].into_iter().filter(|_| world.rank() == 0) {
            let error = world.recv(&mut 0_u8, source, 0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerFinalized, "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_finalized_peer_fails_only_a_wait_that_nothing_else_can_end() {
    on(3, |world| {
        match world.rank() {
            0 => {}
            1 => return world.recv(&mut 0_u8, 0, 0).map(drop),
            _ => {
                world.recv(&mut 0_u8, 0, 0)?;
                std::thread::sleep(Duration::from_millis(20));
                return world.send(&7_u8, 0, 0).map(drop);
            }
        }
        let (mut early, mut send) = (world.irecv(0_u8, 1, 1), world.issend(0_u8, 1, 1));
        let dropped = world.irecv(0_u8, 1, 1);
        world.send(&0_u8, 1, 0)?;
        assert_eq!(world.probe(1, 1).unwrap_err().kind(), ErrorKind::PeerFinalized);
        drop(dropped);
        assert!(world.try_probe(1, 1)?.is_none() && world.try_matched_probe(1, 1)?.is_none());

        let mut halo = world.persistent(vec![0_u8]);
        halo.add_recv(&Layout::of::<u8>(), 1, 1)?;
        let (mut late, mut step) = (world.irecv(0_u8, 1, 1), halo.start());
        let mut answer = world.irecv(0_u8, 2, 0);
        let mut all: [&mut dyn Pending; 5] =
            [&mut early, &mut send, &mut late, &mut step, &mut answer];
        assert_eq!(test_any(&mut all), None);
        world.send(&0_u8, 2, 0)?;
        assert_eq!(wait_any(&mut all), Some(4));
        assert_eq!(answer.wait()?.0, 7);
        assert!(!early.test() && early.outcome().is_none());
        assert!(early.cancel()?.1.is_none() && send.cancel()?.1.is_none());
        assert!(step.cancel()?.1.is_none());
        let mut byte = 0_u8;
        assert!(world.scope(|scope| scope.irecv(&mut byte, 1, 1).cancel())??.is_none());

        assert_eq!(wait_any(&mut [&mut late]), Some(0));
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let errors = [
            late.wait().unwrap_err().error,
            runtime.block_on(world.irecv(0_u8, 1, 1)).unwrap_err().error,
            runtime.block_on(world.matched_probe_async(1, 1)).unwrap_err(),
            world.scope(|scope| _ = scope.irecv(&mut byte, 1, 1)).unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::PeerFinalized; 4]);
        Ok(())
    });
}

#[test]
fn persistent_collectives_match_by_their_creation_however_they_are_started() {
    on(3, |world| {
        let sum = |ranks: &Communicator, all: Vec<usize>| ranks.iallreduce(InPlace, all, Op::Sum);
        let sums = [(); 3].map(|()| world.persistent_collective(sum));
        let barrier = world.persistent_collective(|ranks, ()| ranks.barrier());
        for round in 0..20 {
            let len = if round % 5 == 4 { 10_000 } else { 1 };
            let start = |turn: usize| {
                let which = (turn + world.rank()) % 3;
                (which, sums[which].start(vec![100 * which + round; len]))
            };
            let mut requests: Vec<_> = (0..world.rank()).map(start).collect();
            let mut plain = vec![1_usize; len];
            world.allreduce(InPlace, &mut plain, Op::Sum)?;
            assert_eq!(plain, vec![3; len]);
            requests.extend((world.rank()..3).map(start));
            barrier.start(())?;
            for (which, request) in requests {
                assert_eq!(request.wait()?.0.1, vec![3 * (100 * which + round); len]);
            }
        }
        Ok(())
    });
}

#[test]
#[should_panic(expected = "the first cause")]
fn a_panic_fails_the_other_ranks_and_resumes_in_the_caller() {
    on(3, |world| {
        let big = vec![0_u8; 1 << 20];
        if world.rank() == 2 {
            world.scope(|scope| {
                scope.isend(&big, 0, 5);
                panic!("the first cause");
            })?;
        }
        world.recv(&mut 0_u8, Source::Any, 0).unwrap();
        Ok(())
    });
}
