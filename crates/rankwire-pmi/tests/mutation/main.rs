//! Seeded damage to honest traffic: both ends must answer with an error, never a panic or a hang.

mod damage;

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use damage::damaged;
use rankwire_pmi::frame::{self, Frames};
use rankwire_pmi::{Action, Client, Error, Event, Secret, Server, Snapshot, Testimony, Wait};

#[test]
fn the_server_acts_alike_on_damaged_requests_however_they_are_cut() {
    let honest = b"cmd=init pmi_version=1\ncmd=get_maxes\ncmd=put key=k value=v\ncmd=barrier_in\n\
        cmd=get key=k\ncmd=rw_inquiries\ncmd=rw_gather len=3\na\nbcmd=rw_publish round=1 len=1\nacmd=rw_get round=1 rank=0\n\
        cmd=finalize\ncmd=abort exitcode=3\n";
    let secret = Secret::random().unwrap();
    let server = || Server::new("job", [0]).extended(secret);
    let mut violations = 0;
    for (seed, bytes) in damaged(honest, 5000) {
        let whole = server().receive(0, &bytes);
        let mut piecemeal = server();
        let cut = bytes.chunks(1 + seed as usize % 9).flat_map(|part| piecemeal.receive(0, part));
        assert_eq!(cut.collect::<Vec<_>>(), whole, "seed {seed}");
        violations += usize::from(whole.iter().any(|act| matches!(act, Action::Violation(_))));
    }
    assert!((1000..5000).contains(&violations), "{violations}");
}

fn converse(replies: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    let (socket, mut launcher) = UnixStream::pair().unwrap();
    launcher.write_all(replies).unwrap();
    launcher.shutdown(Shutdown::Write).unwrap();
    let mut client = Client::join(socket, 0, 2)?;
    client.secret()?;
    let gathered = client.all_gather(b"a")?;
    client.finalize().map(|()| gathered)
}

#[test]
fn the_client_survives_damaged_replies() {
    let secret = "5a".repeat(32);
    let plain = format!(
        "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=j\ncmd=maxes vallen_max=1024\n\
         cmd=put_result\ncmd=barrier_out\ncmd=get_result value=32:{secret}\ncmd=put_result\n\
         cmd=barrier_out\ncmd=get_result value=2:62\ncmd=get_result value=63\ncmd=finalize_ack\n"
    );
    let extended = format!(
        "cmd=response_to_init rankwire=1 secret={secret}\ncmd=rw_gathered len=11\n\
         \x01\0\0\0a\x02\0\0\0bccmd=finalize_ack\n"
    );
    for honest in [plain, extended] {
        assert_eq!(converse(honest.as_bytes()).unwrap(), [&b"a"[..], b"bc"]);
        for (seed, bytes) in damaged(honest.as_bytes(), 1500) {
            assert!(converse(&bytes).ok().is_none_or(|all| all.len() == 2), "seed {seed}");
        }
    }
}

#[test]
fn damaged_testimony_is_refused_or_read() {
    let waits = vec![Wait::Collective { name: "barrier".into(), communicator: 300 }];
    let honest = [
        frame::encode(&Testimony::Snapshot(Snapshot { waits, unmatched: Vec::new() })),
        frame::encode(&Testimony::Events(vec![Event::default(); 3].into())),
    ];
    let count = |bytes: &[u8]| {
        let mut frames = Frames::default();
        frames.push(bytes);
        std::iter::from_fn(|| frames.take::<Testimony>().transpose())
            .try_fold(0, |count, value| value.map(|_| count + 1))
    };
    let honest = honest.concat();
    assert_eq!(count(&honest), Ok(2));
    let refused = damaged(&honest, 5000).filter(|(_, bytes)| count(bytes).is_err());
    assert!(refused.count() > 1000);
}
