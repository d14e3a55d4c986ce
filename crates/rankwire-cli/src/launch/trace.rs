//! Writes the ranks' events as one timeline, in the JSON format that Perfetto opens.
//!
//! A rank is a process there. Its events may overlap, which those of one thread may not, so each
//! goes to a lane that is free. The file is closed after every batch and reopened by the next, so
//! it is valid whenever the job ends.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rankwire_pmi::{Event, Stage};
use serde_json::{Value, json};

use super::job::Job;

const OPENING: &str = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[";
const CLOSING: &str = "\n]}\n";

/// Times count from this long before the job. Microseconds since 1970 would lose their fractions
/// in a reader's doubles, and a host whose clock is behind ours must not go below zero.
const LEAD: Duration = Duration::from_secs(3600);

/// The lanes of one rank: when each is free again, and its number.
#[derive(Clone, Default)]
struct Lanes(BTreeSet<(u64, usize)>);

impl Lanes {
    fn occupy(&mut self, start: u64, end: u64) -> usize {
        let free = self.0.range(..=(start, usize::MAX)).next_back().copied();
        let lane = free.and_then(|free| self.0.take(&free)).map_or(self.0.len() + 1, |free| free.1);
        self.0.insert((end, lane));
        lane
    }
}

/// The timeline's file.
pub struct Timeline {
    path: PathBuf,
    file: File,
    /// Where the closing brackets begin.
    end: u64,
    origin: u64,
    lanes: Vec<Lanes>,
    error: Option<io::Error>,
}

impl Timeline {
    pub fn create(path: &Path, job: &Job) -> io::Result<Timeline> {
        let named = |error| io::Error::other(describe(path, &error));
        // Opening a named pipe would wait for its reader, and a pipe cannot be rewritten.
        if path.metadata().is_ok_and(|file| !file.is_file()) {
            return Err(named(io::Error::other("it is not a regular file")));
        }
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut timeline = Timeline {
            path: path.to_owned(),
            file: File::create(path).map_err(named)?,
            end: 0,
            origin: since_1970.saturating_sub(LEAD).as_nanos() as u64,
            lanes: vec![Lanes::default(); job.size()],
            error: None,
        };
        let names = (0..job.size()).map(|rank| {
            let name = json!({ "name": job.describe_rank(rank) });
            format!(
                "\n{}",
                json!({ "ph": "M", "name": "process_name", "pid": rank + 1, "args": name })
            )
        });
        let text = OPENING.to_owned() + &names.collect::<Vec<_>>().join(",");
        timeline.append(text.into_bytes()).map_err(named)?;
        Ok(timeline)
    }

    pub fn add(&mut self, rank: usize, events: &[Event]) {
        if self.error.is_none() {
            let mut text = Vec::new();
            let spelled = events.iter().try_for_each(|event| self.spell(rank, event, &mut text));
            self.error = spelled.and_then(|()| self.append(text)).err();
        }
    }

    pub fn error(self) -> Option<String> {
        self.error.map(|error| describe(&self.path, &error))
    }

    fn spell(&mut self, rank: usize, event: &Event, text: &mut Vec<u8>) -> io::Result<()> {
        let span = |stage: &Stage| {
            let start = stage.start.saturating_sub(self.origin);
            (start, stage.end.saturating_sub(self.origin).max(start))
        };
        let mut slice = |name: &str, (start, end): (u64, u64), lane, details: &Value| {
            let micros = |nanos: u64| format!("{}.{:03}", nanos / 1000, nanos % 1000);
            let (name, pid, ts, dur) = (json!(name), rank + 1, micros(start), micros(end - start));
            // Readers take a thread's number as unique among all processes.
            let tid = lane * (super::job::MOST_RANKS + 1) + pid;
            write!(text, ",\n{{\"ph\":\"X\",\"name\":{name},\"pid\":{pid},\"tid\":{tid},")?;
            write!(text, "\"ts\":{ts},\"dur\":{dur},\"args\":{details}}}")
        };
        let mut details = json!({
            "peer": event.peer, "tag": event.tag, "bytes": event.bytes,
            "route": event.route, "reason": event.reason,
        });
        if let Some(fields) = details.as_object_mut() {
            fields.retain(|_, value| !value.is_null() && value != "");
        }
        let (lanes, whole) = (&mut self.lanes[rank], span(&event.whole));
        let lane = lanes.occupy(whole.0, whole.1);
        slice(&event.whole.name, whole, lane, &details)?;
        let mut stages: Vec<_> = event.stages.iter().map(|it| (span(it), &it.name)).collect();
        stages.sort();
        let mut free_from = whole.0;
        for ((start, end), name) in stages {
            let nests = free_from <= start && end <= whole.1;
            free_from = if nests { end } else { free_from };
            let lane = if nests { lane } else { lanes.occupy(start, end) };
            slice(name, (start, end), lane, &details)?;
        }
        Ok(())
    }

    fn append(&mut self, mut text: Vec<u8>) -> io::Result<()> {
        let len = text.len() as u64;
        text.extend_from_slice(CLOSING.as_bytes());
        self.file.write_all_at(&text, self.end).inspect_err(|_| {
            // The disk may be full; what was there before still fits.
            let _ = self.file.set_len(self.end + CLOSING.len() as u64);
            let _ = self.file.write_all_at(CLOSING.as_bytes(), self.end);
        })?;
        self.end += len;
        Ok(())
    }
}

fn describe(path: &Path, error: &io::Error) -> String {
    format!("cannot write the trace to {}: {error}", path.display())
}
