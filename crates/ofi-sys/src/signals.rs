//! Undoes what libfabric and the libraries under it do to the program's signal handlers.

use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, c_int};

/// libinfinipath takes all of these when it is loaded, and the shm provider takes four.
const TAKEN: [c_int; 6] = [SIGINT, SIGILL, SIGABRT, SIGBUS, SIGSEGV, SIGTERM];

/// Without it, one thread could save the handlers that another is about to undo.
static TURN: Mutex<()> = Mutex::new(());

/// Runs `work`, then puts back the signal handlers that it replaced. Calls must not nest.
///
/// Meanwhile this thread holds back SIGINT and SIGTERM, so that they reach the program's handlers.
pub fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let _saved = Saved::now();
    work()
}

struct Saved {
    actions: [libc::sigaction; TAKEN.len()],
    mask: libc::sigset_t,
}

impl Saved {
    fn now() -> Self {
        // SAFETY: all zeroes is a valid set, and every pointer is to a live one.
        let mask = unsafe {
            let (mut held, mut mask) = (zeroed(), zeroed());
            libc::sigemptyset(&mut held);
            libc::sigaddset(&mut held, SIGINT);
            libc::sigaddset(&mut held, SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut mask);
            mask
        };
        Self { actions: TAKEN.map(action_of), mask }
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        for (signal, saved) in TAKEN.into_iter().zip(&self.actions) {
            if action_of(signal).sa_sigaction != saved.sa_sigaction {
                // SAFETY: this is the action that the program itself had installed.
                unsafe { libc::sigaction(signal, saved, null_mut()) };
            }
        }
        // SAFETY: the mask was filled in by the same call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, null_mut()) };
    }
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid action, and with no new action the call only reads.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_handler_is_put_back() {
        let before = action_of(SIGTERM).sa_sigaction;
        assert_ne!(before, libc::SIG_IGN);
        // SAFETY: ignoring a signal runs no code.
        keeping_signal_handlers(|| unsafe { libc::signal(SIGTERM, libc::SIG_IGN) });
        assert_eq!(action_of(SIGTERM).sa_sigaction, before);
    }
}
