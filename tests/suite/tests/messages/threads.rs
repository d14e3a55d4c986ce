//! Calls from many threads, and waiting on executors.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rankwire::{Backend, Communicator};
use rankwire_suite::{BACKENDS, Case, Gpu, Setup, expect};

use crate::cuda_user::current_context;
use crate::machine::{cpu_time, thread_cpu_time};
use crate::{MIB, case};

const TICK: Duration = Duration::from_millis(10);
const SILENCE: Duration = Duration::from_secs(5);

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        cases.push(case!(4, waiting_ranks_rest_and_wake).over(setup).asleep());
        cases.push(case!(2, eight_threads_share_a_communicator).over(setup));
    }
    cases.push(case!(2, eight_threads_share_a_communicator).over(Setup::Strict));
    cases.push(case!(1, threads_that_slept_leave_no_descriptor_open).asleep());
    for backend in BACKENDS {
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            cases.push(
                case!(backend, 2, threads_that_never_used_the_gpu_move_its_memory).over(setup),
            );
        }
    }
    cases
}

fn threads_that_slept_leave_no_descriptor_open(world: &Communicator) {
    const THREADS: usize = 40;
    let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = open();
    let receive = |world: Communicator| thread::spawn(move || world.recv(&mut 0_u8, 0, 0));
    let threads: Vec<_> = std::iter::repeat_n(world.clone(), THREADS).map(receive).collect();
    thread::sleep(30 * TICK);
    for _ in 0..THREADS {
        world.send(&0_u8, 0, 0).unwrap();
    }
    for thread in threads {
        thread.join().unwrap().unwrap();
    }
    // This thread and the service thread are still alive.
    expect!(open() <= before + 2, "{} descriptors are open, and {before} were", open());
}

fn eight_threads_share_a_communicator(world: &Communicator) {
    let (rank, peer) = (world.rank() as u32, 1 - world.rank());
    let exchange = |tag: u32| {
        let message = |from: u32, number: u32| {
            vec![[from, tag, number]; if number % 500 == 499 { 10_000 } else { 1 }]
        };
        for first in (0..10_000).step_by(20) {
            let post = |number| {
                let room = message(9, number);
                (world.isend(message(rank, number), peer, tag), world.irecv(room, peer, tag))
            };
            let requests: Vec<_> = (first..first + 20).map(post).collect();
            for ((send, receive), number) in requests.into_iter().zip(first..) {
                send.wait().unwrap();
                assert!(receive.wait().unwrap().0 == message(1 - rank, number), "{tag}: {number}");
            }
        }
    };
    thread::scope(|scope| (0..8).for_each(|tag| _ = scope.spawn(move || exchange(tag))));
}

struct Bell(SyncSender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

/// An executor that polls only when woken, and counts the ticks of a timer in between.
fn on_own_executor<T>(future: impl Future<Output = T>) -> (T, u32) {
    let (mut future, mut ticks, (bell, rung)) = (pin!(future), 0, sync_channel(1));
    let waker = Waker::from(Arc::new(Bell(bell)));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (value, ticks);
        }
        while rung.recv_timeout(TICK).is_err() {
            ticks += 1;
        }
    }
}

fn on_tokio<T>(future: impl Future<Output = T>) -> (T, u32) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        // The timer is a task of its own, so that its ticks do not poll the future.
        let ticks = Arc::new(AtomicU32::new(0));
        let counted = Arc::clone(&ticks);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                counted.fetch_add(1, Ordering::Relaxed);
            }
        });
        (future.await, ticks.load(Ordering::Relaxed))
    })
}

/// Adds the CPU time of `work` to `total`.
fn metered<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let (before, outcome) = (thread_cpu_time(), work());
    *total += thread_cpu_time() - before;
    outcome
}

async fn meter_polls<T>(total: &mut Duration, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    std::future::poll_fn(|task| metered(total, || future.as_mut().poll(task))).await
}

fn waiting_ranks_rest_and_wake(world: &Communicator) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    world.barrier().unwrap();
    // The first message wakes a rank that may have no connection yet. Making one costs a provider
    // as much CPU time as many seconds of rest, so the rest is measured up to the second.
    if world.rank() == 0 {
        return [SILENCE / 10, SILENCE].into_iter().for_each(|silence| {
            thread::sleep(silence);
            (1..4).for_each(|rank| _ = world.send(&now(), rank, 0).unwrap());
        });
    }
    let sent = on_own_executor(world.irecv(0_f64, 0, 0)).0.unwrap().0;
    expect!(now() - sent < 1.0, "a first message woke its rank after {:.1} s", now() - sent);
    let (started, cpu_before, request) = (Instant::now(), cpu_time(), world.irecv(0_f64, 0, 0));
    // An executor's timer costs more on a busy machine, so of its thread only our polls count.
    let (thread_before, mut in_polls) = (thread_cpu_time(), Duration::ZERO);
    let (how, (outcome, ticks)) = match world.rank() {
        1 => ("blocked", (metered(&mut in_polls, || request.wait()), u32::MAX)),
        2 => ("on tokio", on_tokio(meter_polls(&mut in_polls, request))),
        _ => ("on its own executor", on_own_executor(meter_polls(&mut in_polls, request))),
    };
    let delay = now() - outcome.unwrap().0;
    let on_this_thread = thread_cpu_time() - thread_before;
    let ours = cpu_time() - cpu_before + in_polls - on_this_thread;
    let share = ours.div_duration_f64(started.elapsed());
    expect!(share < 0.01, "{how}, a rank used {:.1}% of a core", share * 100.0);
    expect!(ticks > 50, "{how}, the timer fired {ticks} times");
    expect!(delay < 1.0, "{how}, a rank woke after {delay:.1} s");
}

fn threads_that_never_used_the_gpu_move_its_memory(world: &Communicator, gpu: &Gpu) {
    let (rank, peer, is_cuda) = (world.rank(), 1 - world.rank(), gpu.backend() == Backend::Cuda);
    let context = || is_cuda.then(current_context);
    for (len, is_awaited) in [(3 * MIB, true), (8, true), (3 * MIB, false), (8, false)] {
        let [ours, theirs] = [(); 2].map(|()| gpu.buffer(gpu.device_kind(), len));
        ours.fill(.., rank as u64);
        let (outgoing, mut incoming, on_main) = (ours.part(..), theirs.part(..), context());
        let exchange = move || {
            if is_awaited {
                let (send, receive) =
                    (world.isend(outgoing, peer, 0), world.irecv(incoming, peer, 0));
                on_own_executor(async { send.await.and(receive.await) }).0.unwrap();
            } else {
                world.sendrecv(&outgoing, peer, 0, &mut incoming, peer, 0).unwrap();
            }
            context()
        };
        let on_thread = thread::scope(|scope| scope.spawn(exchange).join().unwrap());
        world.barrier().unwrap();
        expect!(on_thread.unwrap_or(0) == 0 && context() == on_main, "{len} B changed a context");
        theirs.expect(.., peer as u64, format_args!("{len} B, awaited: {is_awaited}"));
    }
}
