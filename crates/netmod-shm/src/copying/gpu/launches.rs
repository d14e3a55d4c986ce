//! Gathers the copies of a round into one launch.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_mem::{Copies, Strided};
use rankwire_core::{Copier, Fault, Token};

use crate::lock;

/// After a launch, further copies gather until it ends or for this long.
const GATHERING: Duration = Duration::from_micros(20);
/// A burst of copies is over after this long without one.
const LULL: Duration = Duration::from_nanos(1500);
/// So many launches may overlap before copies gather. Two serve an exchange without delay.
const FREE_LAUNCHES: u32 = 2;

#[derive(Default)]
pub struct Launches {
    copies: Copies,
    /// For peers' shared host buffers. The unmapping thread needs it too, to unpin them.
    pub pinning: Arc<Mutex<Copies>>,
    running: usize,
    running_pinned: usize,
    has_queued: bool,
    /// Whether a copy was queued since `news_at` was last set.
    has_news: bool,
    news_at: Option<Instant>,
    /// The launches since the GPUs were last idle, and the time of the latest.
    overlapping: u32,
    latest: Option<Instant>,
    pub total: u64,
}

impl Launches {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.running + self.running_pinned != 0
    }

    /// Whether a copy should wait for company.
    #[inline]
    pub fn is_gathering(&self, now: Instant) -> bool {
        self.overlapping >= FREE_LAUNCHES && self.latest.is_some_and(|at| now - at < GATHERING)
    }

    #[inline]
    pub fn queue(&mut self, to: Strided, from: Strided, key: usize) {
        match (to.count, from.count) {
            (1, 1) => self.copies.copy(to.span, from.span, Token(key as u64)),
            _ => self.copies.copy_strided(to, from, Token(key as u64)),
        }
        self.running += 1;
        (self.has_queued, self.has_news) = (true, true);
    }

    /// Counts a copy that the caller has queued with `pinning`.
    pub fn note_pinned(&mut self) {
        self.running_pinned += 1;
        self.has_queued = true;
    }

    /// Launches what is queued, unless more is still coming while earlier launches run.
    #[inline]
    pub fn flush(&mut self) {
        if self.has_queued && !self.awaits_more() {
            self.has_queued = false;
            self.copies.flush();
            if self.running_pinned != 0 {
                lock(&self.pinning).flush();
            }
            (self.overlapping, self.latest) = (self.overlapping + 1, Some(Instant::now()));
            self.total += 1;
        }
    }

    fn awaits_more(&mut self) -> bool {
        if self.overlapping < FREE_LAUNCHES {
            return false;
        }
        let now = Instant::now();
        if std::mem::take(&mut self.has_news) {
            self.news_at = Some(now);
        }
        self.is_gathering(now) && self.news_at.is_some_and(|at| now - at < LULL)
    }

    /// Fills the empty `ended`.
    pub fn poll(&mut self, ended: &mut Vec<(Token, Result<(), Fault>)>) {
        self.copies.poll(ended);
        let unpinned = ended.len();
        self.running -= unpinned;
        if self.running_pinned != 0 {
            lock(&self.pinning).poll(ended);
            self.running_pinned -= ended.len() - unpinned;
        }
        if !self.is_running() {
            self.overlapping = 0;
        }
    }
}
