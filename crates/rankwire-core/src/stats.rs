//! Counts of messages and bytes per route.

use std::collections::BTreeMap;

use crate::{Reason, Report, Route};

/// Messages and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Messages.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// Traffic in one direction.
#[derive(Clone, Debug, Default)]
pub struct Tally([[Traffic; 2]; Route::ALL.len()]);

impl Tally {
    #[inline]
    pub(crate) fn count(&mut self, report: &Report) {
        if report.failure.is_none() {
            self.add(report.path.route, report.path.staged, report.len);
        }
    }

    #[inline]
    pub(crate) fn count_small(&mut self, route: Route, len: usize) {
        self.add(route, false, len);
    }

    #[inline]
    fn add(&mut self, route: Route, staged: bool, len: usize) {
        let traffic = &mut self.0[route as usize][usize::from(staged)];
        traffic.messages += 1;
        traffic.bytes += len as u64;
    }

    /// The traffic of a route that did, or did not, pass through host staging.
    pub fn of(&self, route: Route, staged: bool) -> Traffic {
        self.0[route as usize][usize::from(staged)]
    }
}

/// What one rank has moved.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// Completed sends.
    pub sent: Tally,
    /// Completed receives.
    pub received: Tally,
    /// How often each reason pushed a buffer to a slower route.
    pub refusals: BTreeMap<&'static str, u64>,
    /// Messages that were still unreceived when this rank finalized.
    pub unreceived: u64,
}

impl Stats {
    /// Adds another engine's counts.
    pub fn add(&mut self, other: &Self) {
        for (own, other) in [(&mut self.sent, &other.sent), (&mut self.received, &other.received)] {
            for (own, other) in own.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()) {
                (own.messages, own.bytes) =
                    (own.messages + other.messages, own.bytes + other.bytes);
            }
        }
        other
            .refusals
            .iter()
            .for_each(|(why, count)| *self.refusals.entry(why).or_default() += count);
        self.unreceived += other.unreceived;
    }

    pub(crate) fn refused(&mut self, reason: Reason) -> Reason {
        *self.refusals.entry(reason.0).or_default() += 1;
        reason
    }
}
