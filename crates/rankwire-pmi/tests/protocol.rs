//! The client against the server, and the server against bad input.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use rankwire_pmi::{Action, Client, Error, Secret, Server};

/// Runs `body` on each rank under Slurm's rules: the longest store name, and each read one whole
/// command of under 1024 bytes.
fn job(size: usize, body: impl Fn(&mut Client) + Sync) {
    let one_short_line = |request: &[u8]| {
        assert!(request.len() < 1024, "a request of {} bytes", request.len());
        assert_eq!(request.iter().position(|&byte| byte == b'\n'), Some(request.len() - 1));
    };
    serve(Server::new(&"n".repeat(255), vec![0; size]), size, one_short_line, body);
}

fn extended(size: usize) -> Server {
    Server::new("job", vec![0; size]).extended(Secret::random().unwrap())
}

/// Runs `body` on each rank, and shows `inspect` each read of the launcher's.
fn serve(
    server: Server,
    size: usize,
    inspect: impl Fn(&[u8]) + Sync,
    body: impl Fn(&mut Client) + Sync,
) {
    let (server, inspect) = (Mutex::new(server), &inspect);
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..size).map(|_| UnixStream::pair().unwrap()).unzip();
    let (server, ours, body) = (&server, &ours, &body);
    thread::scope(|scope| {
        for (rank, socket) in theirs.into_iter().enumerate() {
            socket.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
            scope.spawn(move || {
                let mut client = Client::join(socket, rank, size).unwrap();
                body(&mut client);
                client.finalize().unwrap();
            });
            scope.spawn(move || {
                let mut block = [0; 4096];
                while let Ok(len @ 1..) = (&ours[rank]).read(&mut block) {
                    inspect(&block[..len]);
                    for action in server.lock().unwrap().receive(rank, &block[..len]) {
                        match action {
                            Action::Reply { rank, line } => {
                                (&ours[rank]).write_all(line.as_bytes()).unwrap();
                            }
                            Action::Release(bytes) => {
                                ours.iter().for_each(|mut to| to.write_all(&bytes).unwrap());
                            }
                            other => assert_eq!(other, Action::Joined),
                        }
                    }
                }
            });
        }
    });
    assert!((0..size).all(|rank| server.lock().unwrap().has_finalized(rank)));
}

#[test]
fn all_gather_carries_any_length_repeatedly_within_slurms_limits() {
    let payload = |rank, len| (0..len + rank).map(|i| (i * 7 + rank) as u8).collect::<Vec<_>>();
    job(3, |client| {
        for len in [0, 1, 20_000].into_iter().chain(328..338).chain(662..672) {
            let gathered = client.all_gather(&payload(client.rank(), len)).unwrap();
            assert_eq!(gathered, [0, 1, 2].map(|rank| payload(rank, len)), "length {len}");
        }
    });
}

#[test]
fn our_launcher_gathers_in_one_round_trip() {
    let reads = AtomicUsize::new(0);
    let count = |_: &[u8]| _ = reads.fetch_add(1, Ordering::SeqCst);
    serve(extended(20), 20, count, |client| {
        client.secret().unwrap();
        let gathered = client.all_gather(&vec![b'\n'; client.rank()]).unwrap();
        assert_eq!(gathered, (0..20).map(|rank| vec![b'\n'; rank]).collect::<Vec<_>>());
    });
    assert_eq!(reads.into_inner(), 20 * ["init", "gather", "finalize"].len());
}

#[test]
fn the_ranks_of_a_job_share_a_secret_that_no_other_job_has() {
    let secrets = Mutex::new(Vec::new());
    let record = |client: &mut Client| {
        let secret = client.secret().unwrap();
        assert_eq!(client.secret().unwrap(), secret);
        assert!(!format!("{client:?}").contains(&format!("{secret:?}")));
        secrets.lock().unwrap().push(secret);
    };
    for _ in 0..2 {
        job(3, record);
        serve(extended(3), 3, |_| {}, record);
    }
    let secrets = secrets.into_inner().unwrap();
    assert_eq!(secrets.chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>(), [3; 4]);
}

#[test]
fn a_gather_that_is_too_long_or_meets_a_barrier_is_a_violation() {
    let actions = extended(2).receive(0, b"cmd=rw_gather len=99999999999\n");
    assert!(matches!(&actions[..], [Action::Violation(what)] if what.contains("may give")));
    let mut server = extended(2);
    assert_eq!(server.receive(0, b"cmd=rw_gather len=1\nx"), []);
    assert!(matches!(server.receive(1, b"cmd=barrier_in\n")[..], [Action::Violation(_)]));
}

#[test]
fn a_barrier_keeps_calling_idle_until_the_last_rank_arrives() {
    let released = AtomicBool::new(false);
    job(2, |client| {
        while client.rank() == 1 && !released.load(Ordering::SeqCst) {
            thread::yield_now();
        }
        let mut calls = 0;
        let idle = || {
            calls += 1;
            released.fetch_or(calls == 20, Ordering::SeqCst);
        };
        client.barrier_while(idle).unwrap();
        assert!(released.load(Ordering::SeqCst));
    });
}

#[test]
fn a_launcher_that_hangs_up_or_refuses_is_an_error() {
    let (socket, _) = UnixStream::pair().unwrap();
    assert!(matches!(Client::join(socket, 0, 1), Err(Error::LauncherLost(_))));
    for reply in [&b"cmd=response_to_init rc=-1\n"[..], b"hello\n", &[b'x'; 20_000]] {
        let (socket, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(reply).unwrap();
        assert!(matches!(Client::join(socket, 0, 1), Err(Error::BadReply { .. })));
    }
}

#[test]
fn a_put_is_hidden_until_the_barrier() {
    let mut server = Server::new("job", [0]);
    let reply = |line: &str| [Action::Reply { rank: 0, line: line.into() }];
    server.receive(0, b"cmd=put kvsname=job key=k value=v\n");
    assert_eq!(server.receive(0, b"cmd=get ke"), []);
    assert_eq!(server.receive(0, b"y=k\n"), reply("cmd=get_result rc=1 msg=key_not_found\n"));
    server.receive(0, b"cmd=barrier_in\n");
    assert_eq!(server.receive(0, b"cmd=get key=k\n"), reply("cmd=get_result rc=0 value=v\n"));
}

#[test]
fn nonsense_is_a_violation() {
    for bytes in [
        &b"\xff\n"[..],
        b"mcmd=spawn\n",
        b"cmd=put key=k\n",
        b"cmd=barrier_in\ncmd=barrier_in\n",
        b"cmd=init pmi_version=1\ncmd=init pmi_version=1\n",
        &[b'x'; 20_000],
    ] {
        let actions = Server::new("job", [0, 0]).receive(0, bytes);
        assert!(matches!(actions.last(), Some(Action::Violation(_))), "{actions:?}");
    }
}
