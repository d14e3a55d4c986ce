//! Another job, and a plain socket, reach a rank's endpoint on loopback.

use std::io::Write;
use std::net::TcpStream;

use gpu_attr::Attributes;
use netmod_ofi::{Config, Key};
use rankwire_core::{Fragment, Span, Token};
use transport_conformance::{Job, pattern};

use super::open;

tests![another_jobs_packets_and_fragments_are_dropped, garbage_from_a_plain_socket_harms_nobody];

/// Ranks 0 and 1 are a job. Rank 2 is rank 1 of another, whose rank 0 seems to be at that address.
fn job_and_stranger(config: &Config) -> (Job, Vec<u8>) {
    let of_job = |secret| Config {
        key: Key::new(std::array::from_fn(|at| secret * at as u8)),
        ..config.clone()
    };
    let (ours, addresses) = open(&[of_job(1), of_job(1)]);
    let (mut theirs, mut mistaken) = open(&[of_job(2), of_job(2)]);
    mistaken[0].clone_from(&addresses[0]);
    let mut ranks: Vec<_> = ours.into_iter().map(|it| it.connect(&addresses).unwrap()).collect();
    ranks.push(theirs.remove(1).connect(&mistaken).unwrap());
    (Job::new(ranks), addresses[0].clone().unwrap())
}

fn fragment(job: &mut Job, rank: usize, peer: usize, bytes: &mut [u8]) -> Fragment<Attributes> {
    let address = bytes.as_mut_ptr().expose_provenance();
    // SAFETY: the test's buffers outlive its job, and it reads them only after their fragments.
    let span = unsafe { Span::new(address, bytes.len(), false, Attributes::HOST) };
    let registration = job.rank(rank).register(span, true).unwrap();
    Fragment { peer, lane: 5, span, registration, token: Token(1) }
}

fn another_jobs_packets_and_fragments_are_dropped(config: &Config) {
    let (mut room, mut right, mut wrong) = (vec![0; 100], pattern(1, 100), pattern(2, 100));
    let (mut job, _) = job_and_stranger(config);
    let receive = fragment(&mut job, 0, 1, &mut room);
    job.receive_fragment(0, receive);
    // More messages than there are receives for them.
    for len in [8, 60_000].repeat(30) {
        job.send(2, 0, &pattern(2, len));
        job.poll_until("it has left", |job| job.rank(2).is_drained());
    }
    let stray = fragment(&mut job, 2, 0, &mut wrong);
    job.send_fragment(2, stray);
    job.settle();
    assert_eq!(job.events[0].count(), 0);
    job.greet(0, 1);
    let send = fragment(&mut job, 1, 0, &mut right);
    job.send_fragment(1, send);
    assert_eq!(job.wait_fragment(0, Token(1)), 100);
    assert_eq!(room, pattern(1, 100));
}

fn garbage_from_a_plain_socket_harms_nobody(config: &Config) {
    let (mut job, address) = job_and_stranger(config);
    // An address ends with the endpoint's `sockaddr_in`.
    let [_, _, high, low, host @ ..] = *address[address.len() - 16..].first_chunk::<8>().unwrap();
    assert_eq!(host, [127, 0, 0, 1]);
    let texts = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[0; 2000], &pattern(3, 2000)];
    let sockets = texts.map(|text| {
        let mut socket =
            TcpStream::connect(("127.0.0.1", u16::from_be_bytes([high, low]))).unwrap();
        socket.write_all(text).unwrap();
        socket
    });
    job.greet(1, 0);
    drop(sockets);
    job.greet(1, 0);
}
