//! Tests that every transport must pass, driven through the [`Transport`] trait alone.
//!
//! This crate is internal to rankwire. All ranks of a test live in one thread, so a call that
//! waits for a peer hangs the test.
//!
//! A transport's test binary passes [`trials`] to `libtest_mimic::run`. [`Job`] is public for
//! the tests that concern one transport only.

mod fragments;
mod job;
mod lifetime;
mod memory;
mod packets;
mod sleep;

use std::sync::Arc;

use gpu_attr::Attributes;
pub use job::{Events, Job};
use libtest_mimic::Trial;
pub use memory::pattern;
use rankwire_core::Transport;

/// Makes a job of so many ranks.
type Start<'a> = &'a dyn Fn(usize) -> Job;

/// A test and its name.
type Case = (&'static str, fn(Start));

/// Lists test functions under their own names.
macro_rules! cases {
    ($($test:ident),* $(,)?) => {
        pub(crate) const CASES: &[crate::Case] = &[$((stringify!($test), $test)),*];
    };
}
use cases;

/// Every test, named `label::test`.
///
/// `connect(size)` gives the transports of a new job in the order of their ranks, each connected
/// to all ranks, itself included.
pub fn trials<T: Transport<Attributes> + 'static>(
    label: &str,
    connect: impl Fn(usize) -> Vec<T> + Send + Sync + 'static,
) -> Vec<Trial> {
    boxed_trials(label, move |size| connect(size).into_iter().map(|it| Box::new(it) as _).collect())
}

/// The same, for ranks whose transports differ in type.
pub fn boxed_trials(
    label: &str,
    connect: impl Fn(usize) -> Vec<Box<dyn Transport<Attributes>>> + Send + Sync + 'static,
) -> Vec<Trial> {
    let connect = Arc::new(connect);
    let trial = |(name, test): Case| {
        let connect = Arc::clone(&connect);
        Trial::test(format!("{label}::{name}"), move || {
            test(&|size| Job::of_boxed(connect(size)));
            Ok(())
        })
    };
    let cases = [packets::CASES, fragments::CASES, sleep::CASES, lifetime::CASES];
    cases.concat().into_iter().map(trial).collect()
}
