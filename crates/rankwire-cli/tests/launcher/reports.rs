//! Hang reports and traces, from ranks on this host and on others.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{eventually, run, start};
use crate::hosts::RSH;

crate::tests![
    sigusr1_reports_the_near_miss_and_the_job_goes_on,
    a_timeout_reports_and_ends_the_job,
    the_trace_holds_every_event_even_when_the_job_fails,
];

fn sigusr1_reports_the_near_miss_and_the_job_goes_on() {
    let job = start(&format!("{RSH}exec $ACROSS -H localhost,a:3 $RANK rank wait-for-next"));
    job.await_output("ready", 4);
    let report = "  rank 0 waits for tag 7 from rank 1, which sent tag 8
  rank 0 holds an unmatched message of 16 bytes, tag 8, from rank 1
  ranks 1-3 wait for tag 7 from the next rank
  4 ranks wait in a cycle: 0 -> 1 -> 2 -> 3 -> 0
";
    for round in 1..=2 {
        job.signal(Signal::USR1);
        let reported = eventually(|| job.read("stderr").matches(report).count() == round);
        assert!(reported, "{}", job.read("stderr"));
    }
    job.signal(Signal::TERM);
    job.finish().expect(143, report);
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
