//! Jobs that a rank spawns, and the names that they share.

use std::process::exit;
use std::time::Duration;

use rankwire_pmi::Client;
use rankwire_pmi::spawn::{Offspring, Program, Spawn};
use rustix::process::Signal;

use crate::harness::{eventually, run, start};
use crate::hosts::across;

crate::tests![
    spawned_ranks_take_the_next_slots_and_share_names,
    the_launcher_waits_for_spawned_jobs_and_takes_their_failure_for_its_own,
    a_job_that_cannot_start_is_an_error_of_the_call,
    no_spawned_process_outlives_the_job_that_made_it,
    a_process_without_a_launcher_spawns_by_itself,
];

/// Spawns as many ranks as the first word says, of the command in the others. It then leaves at
/// once, unless `$STAY` is set.
pub fn parent(words: &[String]) {
    let program = Program {
        ranks: words[0].parse().unwrap(),
        name: words[1].clone().into(),
        arguments: words[2..].iter().map(Into::into).collect(),
        hosts: std::env::var("ON").ok(),
        variables: vec![("GIVEN".into(), "-a b".into())],
        ..Program::default()
    };
    let spawn = Spawn { programs: vec![program], greeting: b"hello".into() };
    let stay = || {
        if std::env::var("STAY").is_ok() {
            std::thread::sleep(Duration::from_secs(99));
        }
    };
    let Some(mut client) = Client::from_env().unwrap() else {
        let launcher = std::env::var("RW").unwrap();
        let mut job = Offspring::start(launcher.as_ref(), &spawn, || {}).unwrap_or_else(|error| {
            println!("{error}");
            exit(0)
        });
        stay();
        assert!(eventually(|| job.exit_code().unwrap().is_some()));
        exit(job.exit_code().unwrap().unwrap());
    };
    if client.greeting().unwrap().is_none() {
        assert!(client.publish_name(b"a name", b"a\nport").unwrap());
        assert!(
            client.publish_name(b"gone", b"").unwrap() && client.unpublish_name(b"gone").unwrap()
        );
        assert!(
            client.publish_name(&[0; 9000], b"").unwrap_err().to_string().contains("9000 bytes")
        );
    }
    let outcome = client.spawn_while(&spawn, || {});
    stay();
    client.finalize().unwrap();
    if let Err(error) = outcome {
        println!("{error}");
    }
}

/// Prints its place and what it was given.
pub fn child(client: &Client) {
    assert_eq!(client.greeting().unwrap().unwrap(), b"hello");
    assert_eq!(std::env::var("GIVEN").unwrap(), "-a b");
    assert!(std::fs::exists("stdout").unwrap(), "it is not in its parent's directory");
    let port = client.lookup_name(b"a name").unwrap().map(|port| port.escape_ascii().to_string());
    assert!(port.is_none() || !client.publish_name(b"a name", b"another").unwrap());
    assert!(
        client.lookup_name(b"gone").unwrap().is_none() && !client.unpublish_name(b"gone").unwrap()
    );
    let (host, slots) =
        (std::env::var("HOST").unwrap_or("here".into()), client.universe_size().unwrap());
    println!(
        "{}/{} of {slots} on {host}: {}",
        client.rank(),
        client.size(),
        port.unwrap_or_default()
    );
}

fn spawned_ranks_take_the_next_slots_and_share_names() {
    let ended = across("$ACROSS -H a:2,b,localhost -n 1 $RANK parent 3 $RANK rank child").finish();
    let lines =
        [r"0/3 of 4 on a: a\nport", r"1/3 of 4 on b: a\nport", r"2/3 of 4 on here: a\nport"];
    assert_eq!(ended.expect(0, "").sorted_lines(), lines);
    let ended =
        across("$ACROSS -H a,b,c -n 1 $RANK parent 1 $RANK parent 1 $RANK rank child").finish();
    assert_eq!(ended.expect(0, "").sorted_lines(), [r"0/1 of 3 on c: a\nport"]);
    let ended = across("ON=z $ACROSS $RANK parent 1 $RANK rank child").finish();
    assert_eq!(ended.expect(0, "").sorted_lines(), [r"0/1 of 1 on z: a\nport"]);
}

fn the_launcher_waits_for_spawned_jobs_and_takes_their_failure_for_its_own() {
    let ended = run("$RW run $RANK parent 1 sh -c '$RANK rank join; sleep 2; echo : late'");
    assert_eq!(ended.expect(0, "").stdout, ": late\n");
    let ended = run("STAY=1 $RW run $RANK parent 4 $RANK rank abort").expect(42, "rank 3");
    ended.expect(42, "spawned has failed");
    run("$RW run --timeout 2 $RANK parent 1 $RANK rank block").expect(124, "--timeout");
}

fn a_job_that_cannot_start_is_an_error_of_the_call() {
    for (request, words) in [
        ("2 ./missing", "./missing: no such file"),
        ("2 true", "ended without joining"),
        ("0 true", "from 1 to"),
    ] {
        for launcher in ["$RW run", ""] {
            let ended = run(&format!("{launcher} $RANK parent {request}")).expect(0, "");
            assert!(
                ended.stdout.starts_with("cannot spawn") && ended.stdout.contains(words),
                "{ended:?}"
            );
        }
    }
}

fn no_spawned_process_outlives_the_job_that_made_it() {
    for (signal, code) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let job = across(
            "exec $ACROSS --grace 1 -H localhost,a -n 1 -x STAY=1 $RANK parent 4 $RANK rank block",
        );
        job.await_output("ready", 4);
        job.signal(signal);
        let ended = job.finish();
        assert_eq!(ended.code, code, "{ended:?}");
        assert!(code.is_none() || ended.stdout.matches("caught").count() == 4, "{ended:?}");
        crate::failures::assert_regions_are_gone(&ended);
    }
    let script = "$RW run -- sh -c '$RANK parent 4 $RANK rank block; exit 3'";
    run(script).expect(3, "exited with code 3");
}

fn a_process_without_a_launcher_spawns_by_itself() {
    let ended = run("$RANK parent 2 $RANK rank child").expect(0, "");
    assert_eq!(ended.sorted_lines(), ["0/2 of 2 on here: ", "1/2 of 2 on here: "]);
    run("$RANK parent 4 $RANK rank abort").expect(42, "aborted");
    let job = start("STAY=1 exec $RANK parent 4 $RANK rank block");
    job.await_output("ready", 4);
    job.signal(Signal::KILL);
    crate::failures::assert_regions_are_gone(&job.finish());
}
