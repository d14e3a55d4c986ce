//! The test rank: it joins its job and then plays the part that it is given.

use std::io::Write;
use std::process::{Command, exit};
use std::time::Duration;

use rankwire_pmi::Client;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getuid, pidfd_open};

pub fn main(part: &str) {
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

fn block() -> ! {
    loop {
        std::thread::park();
    }
}

fn on_signal(signal: i32, handler: libc::sighandler_t) {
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
