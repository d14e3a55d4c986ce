//! Sleeps until a transport has an event, another thread rings, or time is up.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rankwire_core::Sleep;
use rustix::event::{EventfdFlags, eventfd};

use super::{Entered, Help, Purpose};

/// How a sleeper learns that it has something to do.
#[derive(Clone, Copy)]
enum News {
    /// By a descriptor. The time-out only covers a wake-up that raced with arming.
    Announced {
        ranks_per_core: u32,
    },
    OnGpu,
    /// A provider has no descriptor, and a rank may idle on it for hours. Each look costs 50 µs.
    Unannounced,
    /// Such a provider moves a large message a little in each poll, and reports only its end.
    MovedByPolls,
}

impl News {
    fn longest_sleep(self, idle: Duration) -> Duration {
        const NAP: Duration = Duration::from_micros(20);
        let millis = Duration::from_millis;
        match self {
            // A core gets no more of these needless wake-ups for having more ranks.
            Self::Announced { ranks_per_core } => {
                (idle / 8).max(millis(1) * ranks_per_core).min(millis(100))
            }
            Self::OnGpu => (idle / 8).clamp(NAP, millis(4)),
            Self::Unannounced => (idle / 8).clamp(NAP, millis(16)),
            Self::MovedByPolls => NAP,
        }
    }
}

thread_local! {
    /// Kept between sleeps, which on a crowded node come with every message.
    static DESCRIPTORS: Cell<Vec<i32>> = const { Cell::new(Vec::new()) };
    static WATCHED: Cell<Vec<libc::pollfd>> = const { Cell::new(Vec::new()) };
    /// The thread's own, so that its descriptor is closed when it ends.
    static BELL: Cell<Option<Arc<Bell>>> = const { Cell::new(None) };
}

/// Wakes one sleeping thread. Without a descriptor to spare, the thread's time-out does.
pub(super) struct Bell(Option<OwnedFd>);

impl Bell {
    fn new() -> Arc<Self> {
        Arc::new(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()))
    }

    pub fn ring(&self) {
        if let Some(descriptor) = &self.0 {
            // A full counter is still a ring.
            let _ = rustix::io::write(descriptor, &1_u64.to_ne_bytes());
        }
    }

    fn sleep(&self, descriptors: &[i32], limit: Duration) {
        let own = self.0.as_ref().map(AsRawFd::as_raw_fd);
        let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut watched = WATCHED.try_with(Cell::take).unwrap_or_default();
        watched.clear();
        watched.extend(own.iter().chain(descriptors).map(watch));
        let limit = libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the array and the time are ours. Numbers, and not borrowed descriptors, since a
        // fault on another thread may close them, which only ends the sleep.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &limit, std::ptr::null()) };
        if let Some(descriptor) = self.0.as_ref().filter(|_| watched[0].revents != 0) {
            let _ = rustix::io::read(descriptor, &mut [0_u8; 8]);
        }
        let _ = WATCHED.try_with(|spare| spare.set(watched));
    }
}

impl Entered<'_> {
    /// Sleeps for a small part of the time spent `idle` at most, so that it adds little delay.
    pub(super) fn sleep(&mut self, idle: Duration, must_poll: bool, purpose: Option<Purpose>) {
        // A round may end requests, which the caller must see before it sleeps.
        if self.make_round(purpose) {
            return;
        }
        self.rounds.purposes.extend(purpose);
        let mut descriptors = DESCRIPTORS.try_with(Cell::take).unwrap_or_default();
        descriptors.clear();
        self.sleep_on(&mut descriptors, idle, must_poll);
        let _ = DESCRIPTORS.try_with(|spare| spare.set(descriptors));
        let purposes = &mut self.rounds.purposes;
        if let Some(place) = purposes.iter().position(|&other| Some(other) == purpose) {
            purposes.swap_remove(place);
        }
    }

    fn sleep_on(&mut self, descriptors: &mut Vec<i32>, idle: Duration, must_poll: bool) {
        let endings = self.worker.engine.endings();
        let elsewhere = self.help_others(Help::BeforeSleep(descriptors));
        // Another thread may have ended what this one waits for, while the lock was released.
        if elsewhere == Some(Sleep::NotNow) || self.worker.engine.endings() != endings {
            return;
        }
        let answer = self.worker.engine.arm(descriptors).or(elsewhere);
        if answer == Some(Sleep::NotNow) {
            return self.unlocked(std::thread::yield_now);
        }
        let bell = BELL.try_with(Cell::take).ok().flatten().unwrap_or_else(Bell::new);
        let must_poll = must_poll || self.worker.has_gates();
        let is_announced = answer.is_none() && bell.0.is_some();
        let news = match (is_announced, must_poll) {
            (false, _) if self.worker.engine.is_streaming() => News::MovedByPolls,
            (_, true) => News::OnGpu,
            (false, false) => News::Unannounced,
            (true, false) => News::Announced { ranks_per_core: self.progress.ranks_per_core },
        };
        if matches!(news, News::Announced { .. }) || gpu_attr::has_no_driver() {
            crate::hang::note_idle(idle);
        }
        let limit = news.longest_sleep(idle);
        self.listeners.add_sleeper(&bell);
        self.unlocked(|| bell.sleep(descriptors, limit));
        self.listeners.remove_sleeper(&bell);
        let _ = BELL.try_with(|own| own.set(bell.0.is_some().then_some(bell)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_silence_slows_the_polls_of_an_idle_rank_but_not_of_one_that_moves_a_message() {
        let (start, later) = (Duration::ZERO, Duration::from_secs(60));
        assert!(
            News::Unannounced.longest_sleep(later) > 100 * News::Unannounced.longest_sleep(start)
        );
        assert_eq!(News::MovedByPolls.longest_sleep(later), News::Unannounced.longest_sleep(start));
    }
}
