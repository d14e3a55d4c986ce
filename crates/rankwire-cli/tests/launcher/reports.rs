//! Hang reports and traces, from ranks on this host and on others.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Running, eventually, run, start};
use crate::hosts::RSH;

crate::tests![
    sigusr1_reports_the_near_miss_and_the_job_goes_on,
    a_timeout_reports_and_ends_the_job,
    a_timeout_reports_the_near_miss,
    probes_sends_collectives_and_finalize_are_reported,
    a_hang_for_want_of_eager_room_names_the_setting,
    messages_are_traced_however_the_rank_ends,
    the_trace_holds_every_event_even_when_the_job_fails,
];

const NEAR_MISS: &str = "  rank 0 waits for tag 7 from rank 1, which sent tag 8
  rank 0 holds an unmatched message of 16 bytes, tag 8, from rank 1
  ranks 1-3 wait for tag 7 from the next rank
  4 ranks wait in a cycle: 0 -> 1 -> 2 -> 3 -> 0
";

fn sigusr1_reports_the_near_miss_and_the_job_goes_on() {
    let job = start(&format!("{RSH}exec $ACROSS -H localhost,a:3 $RANK rank wrong-tag"));
    job.await_output("ready", 4);
    for round in 1..=2 {
        ask_until(&job, |text| text.matches(NEAR_MISS).count() >= round);
    }
    job.signal(Signal::TERM);
    job.finish().expect(143, NEAR_MISS);
}

/// Asks again if need be, since on a loaded machine a rank may answer late.
#[track_caller]
fn ask_until(job: &Running, holds: impl Fn(&str) -> bool) {
    let mut looks = 0..;
    let is_reported = eventually(|| {
        if looks.next().is_some_and(|look| look % 150 == 0) {
            job.signal(Signal::USR1);
        }
        holds(&job.read("stderr"))
    });
    assert!(is_reported, "{}", job.read("stderr"));
}

fn a_timeout_reports_the_near_miss() {
    run("$RW run --timeout 4 -n 4 $RANK rank wrong-tag").expect(124, NEAR_MISS);
}

fn probes_sends_collectives_and_finalize_are_reported() {
    let job = start("exec $RW run -n 5 $RANK rank stuck");
    job.await_output("ready", 5);
    let lines = [
        "rank 0 waits for tag 5 from rank 1",
        "rank 1 waits in barrier, without rank",
        "rank 2 waits to send tag 6 to rank 0",
        "rank 3 waits for tag 9 from any rank",
        "rank 4 waits in finalize, without ranks 0-3",
    ];
    ask_until(&job, |text| lines.iter().all(|line| text.contains(line)));
}

fn a_hang_for_want_of_eager_room_names_the_setting() {
    let job = start("RANKWIRE_UNEXPECTED_BYTES=64KiB exec $RW run -n 2 $RANK rank flood");
    job.await_output("ready", 2);
    ask_until(&job, |text| {
        text.contains("has no room") && text.contains("RANKWIRE_UNEXPECTED_BYTES")
    });
}

fn messages_are_traced_however_the_rank_ends() {
    for (end, code) in [("finalize", 0), ("abort", 5), ("panic", 101)] {
        let job = format!("$RW run --trace t -n 2 $RANK rank pass-and-{end}");
        let ended = run(&format!("{job}; code=$?; cat t; exit $code"));
        assert_eq!(ended.code, Some(code), "{}", ended.stderr);
        let trace: Value = serde_json::from_str(&ended.stdout).unwrap();
        let details = |pid: u32, name: &str| -> Vec<_> {
            let events = trace["traceEvents"].as_array().unwrap().iter();
            events
                .filter(|it| it["pid"] == pid && it["name"] == name)
                .map(|it| &it["args"])
                .collect()
        };
        let receives = details(1, "receive");
        let told = |it: &&Value| format!("{} {} {}", it["peer"], it["tag"], it["bytes"]);
        assert_eq!(
            receives.iter().map(told).collect::<Vec<_>>(),
            ["1 1 8", "1 2 1048576"],
            "{end}"
        );
        assert_eq!(receives[0]["route"], "ring");
        assert_eq!((&details(1, "posted"), &details(1, "matched")), (&receives, &receives));
        assert!(code != 0 || details(2, "send").len() == 2);
    }
}

fn a_timeout_reports_and_ends_the_job() {
    run("$RW run --timeout 0.2 -n 3 sleep 99")
        .expect(124, "after 200ms:\n  ranks 0-2 are outside the library or stopped");
    run("$RW run --timeout 99 true").expect(0, "");
}

fn the_trace_holds_every_event_even_when_the_job_fails() {
    let script = "$ACROSS --trace t -H localhost,a $RANK rank trace; code=$?; cat t; exit $code";
    let ended = run(&format!("{RSH}{script}")).expect(3, "exited with code 3");
    let trace: Value = serde_json::from_str(&ended.stdout).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    for pid in [1, 2] {
        let named = |name: &str| -> Vec<_> {
            events.iter().filter(|event| event["pid"] == pid && event["name"] == name).collect()
        };
        let (sends, stages) = (named("send"), named("pack"));
        assert_eq!((sends.len(), stages.len()), (5000, 5000));
        assert_eq!(sends[7]["args"].to_string(), r#"{"bytes":7,"peer":1,"reason":"a \"b\""}"#);
        assert_eq!((&sends[7]["dur"], &stages[7]["dur"]), (&1.5.into(), &0.25.into()));
        // Each send overlaps the next, and only that one.
        assert!(sends[7]["tid"] != sends[8]["tid"] && sends[7]["tid"] == sends[9]["tid"]);
        assert_eq!(stages[7]["tid"], sends[7]["tid"]);
    }
    assert_eq!(run("$RW run --trace /no/t echo x").expect(1, "trace to /no/t").stdout, "");
}
