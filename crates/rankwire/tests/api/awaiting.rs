//! Futures leave their executor free, and may be dropped or forgotten at any point.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use rankwire::collective::{InPlace, Op};
use rankwire::file::File;
use rankwire::layout::Layout;
use rankwire::{Communicator, ErrorKind, Result, Source, Tag};

use crate::{in_tasks, on};

/// Too long to arrive in one poll.
const LONG: usize = 16 << 20;

pub fn is_ready(future: std::pin::Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

/// Rank 1 makes its call only when told to by a second task of rank 0, which is in its own by then.
async fn with_late_peer<T>(
    world: &Communicator,
    call: impl AsyncFnOnce() -> Result<T>,
) -> Result<T> {
    if world.rank() == 1 {
        world.irecv([0_u8; 0], 0, 99).await?;
        return call().await;
    }
    let (outcome, told) = tokio::join!(call(), async {
        tokio::time::sleep(Duration::from_millis(5)).await;
        world.isend([0_u8; 0], 1, 99).await
    });
    told.map_err(Into::into).and(outcome)
}

#[test]
fn no_awaited_call_blocks_its_executor() {
    let path = std::env::temp_dir().join(format!("rankwire-awaited-{}", std::process::id()));
    in_tasks(2, async |world| {
        let rank = world.rank();
        with_late_peer(&world, async || {
            if rank == 1 {
                return world.isend_value("late", 0, 0).await.map(drop);
            }
            assert_eq!(world.probe_async(1, Tag::Any).await?.tag(), 0);
            assert_eq!(world.recv_value_async::<String>(1, 0).await?.0, "late");
            Ok(())
        })
        .await?;
        let ranks = with_late_peer(&world, async || world.iallgather_value(&rank).await).await?;
        assert_eq!(ranks, [0, 1]);
        with_late_peer(&world, async || world.iduplicate().await).await?;
        with_late_peer(&world, async || world.ishrink().await).await?;
        assert_eq!(with_late_peer(&world, async || world.iagree(6).await).await?.flags, 6);
        let split = async || world.offload(move |world| world.split(0, -(rank as i64))).await;
        assert_eq!(with_late_peer(&world, split).await?.rank(), 1 - rank);

        let path = path.clone();
        let file = world.offload(|world| File::create(world, path)).await?;
        let place = Layout::of::<u8>().repeat(2)?;
        let write = async || Ok(file.iwrite_all(2 * rank as u64, &place, [rank as u8; 2]).await?);
        with_late_peer(&world, write).await?;
        assert_eq!(file.iread_at(0, [9_u8; 4]).await?.0, [0, 0, 1, 1]);
        file.iwrite_at(4 + rank as u64, 7_u8).await?;
        world.ibarrier().await?;
        assert_eq!(file.iread_all(4, &place, [0_u8; 2]).await?.0, [7, 7]);
        world.offload(|_| file.close()).await
    });
    std::fs::remove_file(path).unwrap();
}

#[test]
fn calls_that_only_some_ranks_make_are_offloaded_from_a_rank_alone() {
    in_tasks(3, async |world| {
        if world.rank() == 2 {
            return Ok(());
        }
        let alone = world.alone()?;
        let among = async || {
            let (world, pair) = (world.clone(), world.group().include([0, 1])?);
            alone.offload(move |_| world.create_among(&pair, 0)).await
        };
        let pair = with_late_peer(&world, among).await?.expect("a member");
        assert_eq!(pair.iallgather_value(&world.rank()).await?, [0, 1]);

        let round = async || {
            let pair = pair.clone();
            let run = move |_: &Communicator| {
                let mut data = [pair.rank() as u32 + 7; 2];
                if pair.rank() == 0 {
                    pair.partitioned_recv(1, 1, 0)?.run(&mut data, |_| ())?;
                } else {
                    pair.partitioned_send(1, 2, 0, 0)?.run(|round| round.ready(0, &data))??;
                }
                Ok(data)
            };
            alone.offload(run).await
        };
        assert_eq!(with_late_peer(&world, round).await?, [8, 8]);
        Ok(())
    });
}

#[test]
fn futures_can_be_spawned_on_other_threads() {
    in_tasks(1, async |world| {
        let sent = tokio::spawn(world.isend_vec(&[true], 0, 0));
        let received = tokio::spawn(async move {
            world.probe_async(0, 0).await?;
            world.incoming_vecs::<bool>(0, 0).next().await.expect("a message")?;
            world.isend_value(&1, 0, 0).await?;
            world.recv_value_async::<u8>(0, 0).await
        });
        sent.await.unwrap()?;
        assert_eq!(received.await.unwrap()?.0, 1);
        Ok(())
    });
}

#[test]
fn a_receive_that_is_dropped_after_every_poll_loses_no_message_and_keeps_their_order() {
    let lens = [LONG, 1, LONG + 4, 0, 40_000];
    on(2, |world| {
        if world.rank() == 1 {
            let send = |(&len, fill): (&usize, u8)| world.isend(vec![fill; len], 0, 5);
            let sends: Vec<_> = lens.iter().zip(1..).map(send).collect();
            return sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?));
        }
        for (len, fill) in lens.into_iter().zip(1..) {
            let bytes = loop {
                let receive = pin!(world.recv_bytes_async(Source::Any, 5));
                if let std::task::Poll::Ready(bytes) =
                    receive.poll(&mut Context::from_waker(Waker::noop()))
                {
                    break bytes?;
                }
            };
            assert!(bytes == vec![fill; len], "message {fill} has {} bytes", bytes.len());
        }
        Ok(())
    });
}

#[test]
fn a_message_that_a_dropped_receive_had_begun_goes_to_the_next_that_matches() {
    on(1, |world| {
        let send = world.isend(vec![0x0101_0101_u32; 4 * LONG], 0, 5);
        world.probe(0, 5)?;
        assert!(!is_ready(pin!(world.recv_vec_async::<u32>(0, 5))));
        assert!(world.try_probe(0, 5)?.is_none(), "the receive had matched");

        world.send(&[2_u8], 0, 6)?;
        assert_eq!(world.recv_bytes(0, 6)?, [2_u8][..]);
        assert_eq!(world.recv_vec::<[u8; 3]>(0, 5).unwrap_err().kind(), ErrorKind::Mismatch);
        let (words, status) = world.recv_vec::<u32>(Source::Any, Tag::Any)?;
        assert_eq!((status.tag(), words.len(), words.last()), (5, 4 * LONG, Some(&0x0101_0101)));
        Ok(send.wait().map(drop)?)
    });
}

#[test]
fn forgotten_and_dropped_futures_hold_up_no_other_rank() {
    on(2, |world| {
        if world.rank() == 0 {
            let mut receive = Box::pin(world.recv_vec_async::<u8>(1, 0));
            world.probe(1, 0)?;
            is_ready(receive.as_mut());
            std::mem::forget(receive);
            std::mem::forget(world.iallgather_vec(&vec![1_u8; 100_000]));
            drop(world.ibroadcast_value(Some(&7), 0));
            drop(world.offload(Communicator::barrier));
        } else {
            world.send(&vec![0_u8; LONG], 0, 0)?;
            assert_eq!(world.allgather_vec(&[2_u8])?, [vec![1; 100_000], vec![2]]);
            assert_eq!(world.broadcast_value::<i32>(None, 0)?, 7);
            world.offload(Communicator::barrier).wait()?;
        }
        world.allreduce(InPlace, &mut 1, Op::Sum)
    });
}

#[test]
fn a_stream_goes_on_after_a_wrong_value_and_ends_with_its_source() {
    in_tasks(3, async |world| {
        if world.rank() > 0 {
            world.send_value(&1, 0, 0)?;
            world.send_value("two", 0, 0)?;
            return world.send_value(&3, 0, 0).map(drop);
        }
        for source in [Source::Rank(1), Source::Any] {
            let (mut stream, mut items) = (world.incoming_values::<u8>(source, 0), Vec::new());
            while let Some(item) = stream.next().await {
                items.push(item.map(|(value, _)| value).map_err(|error| error.kind()));
            }
            assert_eq!(items, [Ok(1), Err(ErrorKind::Mismatch), Ok(3)]);
        }
        let error = world.recv_value_async::<u8>(1, 0).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerFinalized);

        let mut stream = world.incoming_vecs::<u8>(3, 0);
        assert_eq!(stream.next().await.unwrap().unwrap_err().kind(), ErrorKind::InvalidRank);
        assert!(stream.next().await.is_none());
        Ok(())
    });
}

#[test]
fn a_stream_that_always_has_a_message_lets_other_tasks_run() {
    in_tasks(1, async |world| {
        (0..200).try_for_each(|_| world.send(&0_u8, 0, 0).map(drop))?;
        let (other, mut stream) = (tokio::spawn(async {}), world.incoming_vecs::<u8>(0, 0));
        for _ in 0..200 {
            stream.next().await.unwrap()?;
        }
        assert!(other.is_finished());
        Ok(())
    });
}

#[test]
#[should_panic(expected = "on the other thread")]
fn a_panic_in_offloaded_calls_resumes_in_the_caller() {
    on(1, |world| world.offload(|_| panic!("on the other thread")).wait());
}
