//! Runs the transport's own rings, mail and sleep under loom, which tries the orders in which
//! threads may run and stores may be seen. Sizes, atomics and system calls are this test's.
#![allow(dead_code, reason = "the transport's files hold more than is modelled")]

#[path = "../../crates/netmod-shm/src/header.rs"]
mod header;
#[path = "../../crates/netmod-shm/src/mail.rs"]
mod mail;
#[path = "../../crates/netmod-shm/src/region.rs"]
mod region;
#[path = "../../crates/netmod-shm/src/ring.rs"]
mod ring;

mod layout;
mod node;
mod streaming;
mod sync;

mod rings;
mod sleep;

use streaming::Buffer;

/// The largest payload of a packet.
const EAGER: usize = layout::CAPACITY / 2;

/// Tries every run of `model` in which threads are interrupted at most `preemptions` times.
fn check(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || {
        sync::start_run();
        streaming::start_run();
        model();
    });
}
