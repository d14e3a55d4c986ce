//! Takes in what ranks tell the launcher besides PMI: answers for hang reports, and their traces.

use std::io;
use std::time::{Duration, Instant};

use rankwire_pmi::frame::{Frames, Garbled};
use rankwire_pmi::{Snapshot, Testimony};

use super::job::Job;
use super::trace::Timeline;

/// How long ranks get to say what they wait for.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// A question that has been put to all ranks.
struct Inquiry {
    until: Instant,
    answers: Vec<Option<Snapshot>>,
}

/// The launcher's end of all ranks' sockets for inquiries.
pub struct Inquest {
    streams: Vec<Frames>,
    inquiry: Option<Inquiry>,
    timeline: Option<Timeline>,
}

impl Inquest {
    pub fn new(job: &Job) -> io::Result<Inquest> {
        let timeline = job.trace.as_deref().map(|path| Timeline::create(path, job)).transpose()?;
        let streams = std::iter::repeat_with(Frames::default).take(job.size()).collect();
        Ok(Inquest { streams, inquiry: None, timeline })
    }

    /// Takes the next bytes from `rank`. None at all start its stream afresh.
    pub fn hear(&mut self, rank: usize, bytes: &[u8]) -> Result<(), Garbled> {
        let stream = &mut self.streams[rank];
        if bytes.is_empty() {
            *stream = Frames::default();
        }
        stream.push(bytes);
        while let Some(testimony) = stream.take().inspect_err(|_| *stream = Frames::default())? {
            match (testimony, &mut self.inquiry, &mut self.timeline) {
                (Testimony::Snapshot(now), Some(inquiry), _) => inquiry.answers[rank] = Some(now),
                (Testimony::Events(events), _, Some(timeline)) => timeline.add(rank, &events),
                _ => {}
            }
        }
        Ok(())
    }

    /// Starts collecting answers, in place of any that were being collected.
    pub fn open(&mut self, now: Instant) {
        let answers = vec![None; self.streams.len()];
        self.inquiry = Some(Inquiry { until: now + ANSWER_TIME, answers });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.inquiry.as_ref().map(|inquiry| inquiry.until)
    }

    /// Each rank's answer, once the time is up or every rank that `may_answer` has done so.
    pub fn close(
        &mut self,
        now: Instant,
        may_answer: impl Fn(usize) -> bool,
    ) -> Option<Vec<Option<Snapshot>>> {
        let is_over = |Inquiry { until, answers }: &mut Inquiry| {
            now >= *until || (0..answers.len()).all(|r| answers[r].is_some() || !may_answer(r))
        };
        self.inquiry.take_if(is_over).map(|inquiry| inquiry.answers)
    }

    /// Why the timeline is incomplete, if it is.
    pub fn trace_error(self) -> Option<String> {
        self.timeline?.error()
    }
}
