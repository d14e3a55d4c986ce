//! The test rank: it joins its job and then plays the part that it is given.

use std::io::Write;
use std::process::{Command, exit};
use std::time::Duration;

use rankwire::Source;
use rankwire_pmi::{Client, Event, Stage};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getuid, pidfd_open};

pub fn main(part: &str) {
    if part == "meet" {
        let world = rankwire::init().unwrap();
        return world.barrier().and_then(|()| world.finalize()).unwrap();
    }
    if let Some(play) = crate::users::part(part) {
        return rankwire::init().and_then(play).unwrap();
    }
    if let Some(seconds) = part.strip_prefix("soak=") {
        return crate::soak::main(seconds.parse().unwrap()).unwrap();
    }
    if let "exchange" | "exchange-for-ever" = part {
        return exchange(part != "exchange").unwrap();
    }
    let mut client = match Client::from_env() {
        Ok(Some(client)) => client,
        Ok(None) => return println!("alone"),
        Err(error) => {
            eprintln!("{error}");
            exit(9);
        }
    };
    let rank = client.rank();
    match part {
        "join" => {}
        "finalize-early" => return client.finalize().unwrap(),
        "gather" => {
            let payload = |rank| vec![rank as u8; if rank == 1 { 3000 } else { rank % 5 }];
            let all = client.all_gather(&payload(rank)).unwrap();
            assert_eq!(all, (0..client.size()).map(payload).collect::<Vec<_>>());
            println!("gathered");
        }
        "secret" => {
            let secret = client.secret().unwrap();
            // More than a socket holds, once gathered.
            let payload = |rank| vec![rank as u8; 100_000];
            let all = client.all_gather(&payload(rank)).unwrap();
            assert!(all.into_iter().eq((0..client.size()).map(payload)));
            println!("{secret:?}");
        }
        "directory" => look_up_all(&mut client),
        "child" => crate::spawning::child(&client),
        "survive" => survive(&mut client),
        "trace" => trace_and_fail(client),
        "join-again" => {
            eprintln!("{}", Client::from_env().unwrap_err());
            let child =
                Command::new(std::env::current_exe().unwrap()).args(["rank", "join"]).status();
            assert_eq!(child.unwrap().code(), Some(9));
        }
        "panic" => {
            barrier(&mut client);
            assert!(rank != 2, "the halo is torn");
        }
        "skip-finalize" if rank == 1 => exit(0),
        "skip-finalize" => {}
        "hang-up" if rank == 1 => {
            drop(client);
            block();
        }
        "hang-up" => {}
        "abort" => {
            on_signal(libc::SIGTERM, libc::SIG_IGN);
            barrier(&mut client);
            if rank == 3 {
                client.abort(42);
            }
            block();
        }
        "domino" => domino(client),
        "block" => block_with_region(client),
        _ => panic!("no part called {part}"),
    }
    barrier(&mut client);
    client.finalize().unwrap();
}

fn barrier(client: &mut Client) {
    client.barrier_while(|| std::thread::sleep(Duration::from_millis(5))).unwrap();
}

/// Publishes twice, and fetches every share of both rounds from two threads, also during barriers.
/// It prints its program's index and the ranks of its host.
fn look_up_all(client: &mut Client) {
    let share = |round: usize, rank: usize| vec![rank as u8; round * 1500 + rank];
    let (own, size, mut rounds) = (client.rank(), client.size(), Vec::new());
    for round in 0..2 {
        rounds.push(client.publish(&share(round, own)).unwrap());
        // A launcher that has fetched a rank's first share must not take that for all there is.
        assert_eq!(rounds[round].get(size - 1 - own).unwrap(), share(round, size - 1 - own));
    }
    let fetch_all = || {
        for (round, rank) in (0..2 * size).map(|index| (index % 2, index / 2)) {
            assert_eq!(rounds[round].get(rank).unwrap(), share(round, rank));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(fetch_all);
        (0..3).for_each(|_| client.barrier_while(fetch_all).unwrap());
    });
    let is_near = |&rank: &usize| rounds[0].host_of(rank) == rounds[0].host_of(own);
    assert_eq!(rounds[0].neighbours(), Vec::from_iter((0..size).filter(is_near)));
    println!("{} {:?}", client.program_index().unwrap_or(0), rounds[0].neighbours());
}

/// Ranks in `$VICTIMS` run the shell command in `$DEATH`. The others wait for the news, and print it.
fn survive(client: &mut Client) {
    let [victims, death] = ["VICTIMS", "DEATH"].map(|name| std::env::var(name).unwrap());
    let victims: Vec<usize> = victims.split(',').map(|rank| rank.parse().unwrap()).collect();
    let failures = client.failures().unwrap();
    client.publish(&[]).unwrap();
    if victims.contains(&client.rank()) {
        exit(Command::new("sh").args(["-c", &death]).status().unwrap().code().unwrap_or(1));
    }
    assert!(crate::harness::eventually(|| failures.ranks().unwrap().len() == victims.len()));
    let mut failed = failures.ranks().unwrap();
    failed.sort_unstable();
    println!("{failed:?}");
}

/// Through the library, every rank sends to every other, and receives by wildcard. It prints its
/// local rank, and whose small messages came through shared memory.
fn exchange(for_ever: bool) -> rankwire::Result<()> {
    let world = rankwire::init()?;
    let others: Vec<_> = (0..world.size()).filter(|&rank| rank != world.rank()).collect();
    let mut near = Vec::new();
    let lengths = [8, 3_000_000].into_iter().cycle().take(if for_ever { usize::MAX } else { 2 });
    for (tag, len) in (0..1000).cycle().zip(lengths) {
        let send = |&to: &usize| world.isend(vec![world.rank() as u8 + 1; len], to, tag);
        let sends: Vec<_> = others.iter().map(send).collect();
        let mut heard = Vec::new();
        for _ in &others {
            let mut bytes = vec![0; len];
            let status = world.recv(&mut bytes, Source::Any, tag)?;
            assert!(bytes == vec![status.peer() as u8 + 1; len]);
            heard.push(status.peer());
            near.extend(
                (tag == 0 && status.route() == rankwire::Route::Ring).then_some(status.peer()),
            );
        }
        heard.sort_unstable();
        assert_eq!(heard, others);
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
    }
    println!("{} near {near:?}", world.local_rank());
    world.finalize()
}

fn trace_and_fail(mut client: Client) -> ! {
    assert_eq!(std::env::var("RANKWIRE_TRACE").unwrap(), "1");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let event = |index: u64| {
        let start = now + 1000 * index;
        Event {
            whole: Stage { name: "send".into(), start, end: start + 1500 },
            peer: Some(1),
            bytes: index,
            reason: "a \"b\"".into(),
            stages: vec![Stage { name: "pack".into(), start, end: start + 250 }],
            ..Event::default()
        }
    };
    client.take_inquiries().unwrap().trace(&(0..5000).map(event).collect::<Vec<_>>());
    barrier(&mut client);
    exit(3);
}

fn block() -> ! {
    loop {
        std::thread::park();
    }
}

pub fn on_signal(signal: i32, handler: libc::sighandler_t) {
    // SAFETY: the only handler used calls nothing but `write`.
    unsafe { libc::signal(signal, handler) };
}

/// Rank 2 exits with 7 when told to; the others see it by pidfd, and exit with 1 at once.
fn domino(mut client: Client) -> ! {
    let pids = client.all_gather(&std::process::id().to_ne_bytes()).unwrap();
    let first = Pid::from_raw(i32::from_ne_bytes(pids[2][..].try_into().unwrap())).unwrap();
    let pidfd = pidfd_open(first, PidfdFlags::empty()).unwrap();
    barrier(&mut client);
    println!("ready");
    if client.rank() == 2 {
        crate::harness::eventually(|| std::fs::exists("go").unwrap());
        exit(7);
    }
    poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None).unwrap();
    exit(1);
}

/// Makes a file as libfabric's shm provider would, reports signals, and never ends by itself.
fn block_with_region(mut client: Client) -> ! {
    extern "C" fn report(_: i32) {
        // SAFETY: the text is 7 bytes long.
        unsafe { libc::write(1, c"caught\n".as_ptr().cast(), 7) };
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1] {
        on_signal(signal, report as *const () as libc::sighandler_t);
    }
    let region = format!("/dev/shm/{}:{}:0", std::process::id(), getuid().as_raw());
    std::fs::File::create_new(&region).unwrap().write_all(b"region").unwrap();
    barrier(&mut client);
    println!("ready {region}");
    block();
}
