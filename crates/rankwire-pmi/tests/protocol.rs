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

/// Pairs of ranks go round three hosts.
fn host_of(rank: usize) -> usize {
    rank / 2 % 3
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
    let hosts: Vec<_> = (0..size).map(host_of).collect();
    let (server, inspect) = (Mutex::new(server.placed_on(&hosts)), &inspect);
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
                    let mut server = server.lock().unwrap();
                    for action in server.receive(rank, &block[..len]) {
                        match action {
                            Action::Reply { rank, bytes } => {
                                (&ours[rank]).write_all(&bytes).unwrap();
                            }
                            Action::ReleaseHost { host, bytes } => {
                                let near = ours.iter().enumerate();
                                for (_, mut to) in near.filter(|(rank, _)| host_of(*rank) == host) {
                                    to.write_all(&bytes).unwrap();
                                }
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
fn any_thread_fetches_any_share_of_any_round_even_during_a_barrier() {
    let share = |round: usize, rank: usize| vec![rank as u8; round * 700 + rank];
    let body = |client: &mut Client| {
        let own = client.rank();
        let rounds = [0, 1].map(|round| client.publish(&share(round, own)).unwrap());
        let near: Vec<_> = (0..8).filter(|&rank| host_of(rank) == host_of(own)).collect();
        assert_eq!(rounds[0].neighbours(), near);
        let fetch_all = || {
            for (round, rank) in (0..16).map(|index| (index % 2, index / 2)) {
                assert_eq!(rounds[round].get(rank).unwrap(), share(round, rank));
                assert_eq!(rounds[round].host_of(rank), host_of(rank));
            }
        };
        thread::scope(|scope| {
            scope.spawn(fetch_all);
            (0..3).for_each(|_| client.barrier_while(fetch_all).unwrap());
        });
    };
    job(8, body);
    serve(extended(8), 8, |_| {}, body);
}

#[test]
fn what_a_rank_is_sent_at_start_up_does_not_grow_with_the_job() {
    let longest_release = |size: usize| {
        let hosts: Vec<_> = (0..size).map(|rank| rank / 8).collect();
        let mut server = extended(size).placed_on(&hosts);
        let request = [&b"cmd=rw_publish round=1 len=100\n"[..], &[7; 100]].concat();
        let len = |action| match action {
            Action::ReleaseHost { bytes, .. } => bytes.len(),
            other => panic!("{other:?}"),
        };
        (0..size).flat_map(|rank| server.receive(rank, &request)).map(len).max().unwrap()
    };
    // The number of hosts has four more digits.
    assert_eq!(longest_release(131_072), longest_release(16) + 4);
}

#[test]
fn a_directory_does_not_keep_the_socket_open() {
    let kept = Mutex::new(Vec::new());
    serve(
        extended(3),
        3,
        |_| {},
        |client| {
            let directory = client.publish(b"a").unwrap();
            kept.lock().unwrap().push(directory);
        },
    );
    for directory in kept.into_inner().unwrap() {
        let far = (0..3).find(|rank| !directory.neighbours().contains(rank)).unwrap();
        assert!(matches!(directory.get(far), Err(Error::Left)));
    }
}

#[test]
fn survivors_hear_of_each_failure_once_and_meet_without_the_dead() {
    let mut server = extended(4).keeping_going(true);
    let told = |rank, list: &[u8]| Action::Reply {
        rank,
        bytes: [format!("cmd=rw_failed len={}\n", list.len()).as_bytes(), list].concat(),
    };
    assert_eq!(server.receive(0, b"cmd=rw_watch known=0\ncmd=barrier_in\n"), []);
    assert_eq!(server.receive(3, b"cmd=barrier_in\n"), []);
    assert_eq!(server.exclude(&[3]), [told(0, &[3, 0, 0, 0])]);
    assert_eq!(server.receive(1, b"cmd=barrier_in\n"), []);
    let release = Action::Release(b"cmd=barrier_out rc=0\n".into());
    assert_eq!(server.exclude(&[2, 3]), std::slice::from_ref(&release));
    assert_eq!(server.receive(0, b"cmd=rw_watch known=1\n"), [told(0, &[2, 0, 0, 0])]);
    assert_eq!(server.receive(0, b"cmd=barrier_in\n"), []);
    assert!(server.is_awaited(1) && !server.is_awaited(2));
    assert_eq!(server.receive(1, b"cmd=barrier_in\n"), [release]);
    assert_eq!(server.receive(0, b"cmd=rw_publish round=1 len=0\n"), []);
    assert_eq!(server.receive(1, b"cmd=rw_publish round=1 len=0\n"), []);
    assert!(server.is_awaited(2));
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
    let reply = |line: &str| [Action::Reply { rank: 0, bytes: line.into() }];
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
