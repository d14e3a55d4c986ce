//! The API on ranks that are threads. The multi-process suite covers transports and GPU memory.

use std::time::Duration;

use rankwire::{Communicator, ErrorKind, Result, Source, Tag, local, wait_all, wait_any};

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
