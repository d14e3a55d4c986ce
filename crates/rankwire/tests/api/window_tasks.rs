//! A task can lock, use and unlock a window while its executor runs other tasks.

use std::time::Duration;

use rankwire::window::Window;
use rankwire::{BufferMut, Communicator, ErrorKind, Result, SharedBuffer};
use tokio::time::{sleep, timeout};

use crate::in_tasks;

const MOMENT: Duration = Duration::from_millis(5);

/// Runs a check on a window that the ranks map, and on one that they reach by messages.
macro_rules! on_both_kinds {
    ($size:literal, $check:ident) => {
        in_tasks($size, async |world| {
            $check(&world, &mut world.window(SharedBuffer::<u64>::new(2)?)?).await?;
            $check(&world, &mut world.window(vec![0_u64; 2])?).await
        })
    };
}

trait Counters: BufferMut<Element = u64> + Send + 'static {}
impl<B: BufferMut<Element = u64> + Send + 'static> Counters for B {}

/// Reads rank 0's first element in one of the four ways to get at it.
async fn read(window: &mut Window<impl Counters>, way: u64) -> Result<u64> {
    let epoch = match way {
        0 => window.lock_async(0).await?,
        1 => window.lock_shared_async(0).await?,
        2 => window.lock_all_async().await?,
        _ => return Ok(window.local_async().await?.as_slice()?[0]),
    };
    let value = epoch.iload((0, 0)).await?;
    epoch.end_async().await.map(|()| value)
}

#[test]
fn a_wait_for_a_lock_blocks_no_task_and_can_be_given_up() {
    /// Rank 1 holds rank 0's lock until a second task of rank 0 tells it to write and let go.
    async fn check(world: &Communicator, window: &mut Window<impl Counters>) -> Result<()> {
        for way in 0..4 {
            if world.rank() == 1 {
                let epoch = window.lock_async(0).await?;
                epoch.iflush().await?;
                world.ibarrier().await?;
                world.irecv([0_u8; 0], 0, 0).await?;
                epoch.iput([10 + way], (0, 0)).await?;
                epoch.end_async().await?;
            } else {
                world.ibarrier().await?;
                assert!(timeout(MOMENT, read(window, way)).await.is_err(), "way {way} got in");
                let release = async {
                    sleep(MOMENT).await;
                    world.isend([0_u8; 0], 1, 0).await
                };
                let (found, released) = tokio::join!(read(window, way), release);
                assert_eq!(released.map(|_| found)??, 10 + way);
            }
            world.ibarrier().await?;
        }
        Ok(())
    }
    on_both_kinds!(2, check);
}

#[test]
fn awaited_locks_exclude_and_awaited_atomics_give_the_old_value() {
    async fn check(world: &Communicator, window: &mut Window<impl Counters>) -> Result<()> {
        for _ in 0..40 {
            let epoch = window.lock_async(0).await?;
            let count = epoch.iload((0, 0)).await?;
            assert_eq!(epoch.iswap(count + 1, (0, 0)).await?, count);
            assert_eq!(epoch.icompare_and_swap(count + 7, 0, (0, 1)).await?, count);
            assert_eq!(epoch.icompare_and_swap(count, count + 1, (0, 1)).await?, count);
            epoch.end_async().await?;
        }
        world.ibarrier().await?;
        if world.rank() == 0 {
            assert_eq!(window.local_async().await?.as_slice()?, [120, 120]);
        }
        assert_eq!(window.lock_async(3).await.unwrap_err().kind(), ErrorKind::InvalidRank);
        let epoch = window.lock_shared_async(1).await?;
        assert_eq!(epoch.iload((1, 2)).await.unwrap_err().kind(), ErrorKind::OutsideWindow);
        epoch.end_async().await
    }
    on_both_kinds!(3, check);
}

#[test]
fn an_awaited_put_brings_its_signal() {
    async fn check(world: &Communicator, window: &mut Window<impl Counters>) -> Result<()> {
        let (rank, epoch) = (world.rank(), window.lock_all_async().await?);
        assert_eq!(epoch.put_with_signal_async(vec![5, 6], (1 - rank, 0)).await?, [5, 6]);
        epoch.signalled(1).await?;
        assert_eq!(epoch.iget([0; 2], (rank, 0)).await?.0, [5, 6]);
        epoch.end_async().await
    }
    on_both_kinds!(2, check);
}

#[test]
fn an_unlock_that_is_dropped_still_releases_and_lets_the_window_be_freed() {
    async fn check(world: &Communicator, window: &mut Window<impl Counters>) -> Result<()> {
        for micros in (0..200).step_by(10) {
            let epoch = window.lock_async(1 - world.rank()).await?;
            epoch.iflush().await?;
            let mut ending = std::pin::pin!(epoch.end_async());
            let start = std::time::Instant::now();
            while !crate::awaiting::is_ready(ending.as_mut())
                && start.elapsed().as_micros() < micros
            {}
        }
        window.local_async().await.map(drop)
    }
    on_both_kinds!(2, check);
}

#[test]
fn a_window_can_be_used_in_a_spawned_task() {
    in_tasks(1, async |world| {
        let mut window = world.window(vec![3_u64])?;
        let task = tokio::spawn(async move { read(&mut window, 2).await });
        assert_eq!(task.await.unwrap()?, 3);
        Ok(())
    });
}
