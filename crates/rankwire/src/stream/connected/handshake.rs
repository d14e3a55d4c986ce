//! The messages by which the ends of connected messages find each other and agree on a route.

use bytemuck::{Pod, Zeroable};
use rankwire_core::{Envelope, Mappable, Pattern, RequestId};

use crate::buffer::{Lend, LendMut};
use crate::p2p::{NONBLOCKING, error_of};
use crate::peer_memory::PeerMemory;
use crate::progress::Step;
use crate::{Communicator, Result};

/// What a sender says of one message.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    /// Repeats the communicator and the tag, of which the card's address is a digest.
    pub label: [u32; 2],
    /// The id and the tag of the answer, and then of the bytes if they are relayed.
    pub address: [u32; 2],
    pub len: usize,
    /// The sender's process id.
    pub process: usize,
    pub memory: PeerMemory,
    /// The sender's flags. Their size is 0 unless the node's ranks can map them.
    pub flags: Mappable,
}

/// What a receiver answers.
pub(super) mod answer {
    pub const PULLS: u64 = 1;
    pub const WANTS_RELAY: u64 = 2;
    pub const REFUSES: u64 = 3;
}

/// Sends and receives some records together, and blocks until all have ended.
pub(super) fn exchange<T: Pod>(
    ranks: &Communicator,
    sent: &[(Envelope, T)],
    awaited: impl ExactSizeIterator<Item = Pattern>,
) -> Result<Vec<T>> {
    let mut heard = vec![T::zeroed(); awaited.len()];
    let (mut entered, mut posted) = (ranks.context.progress.enter(), Vec::<RequestId>::new());
    let plain = "plain host memory can always be lent";
    for (pattern, record) in awaited.zip(&mut heard) {
        let mut loan = bytemuck::bytes_of_mut(record).lend_mut().expect(plain);
        posted.push(entered.worker.receive(pattern, &mut loan));
    }
    for (envelope, record) in sent {
        let mut loan = bytemuck::bytes_of(record).lend().expect(plain);
        posted.push(entered.worker.start_send(*envelope, &mut loan, NONBLOCKING));
    }
    entered.flush();
    let mut outcome = Ok(());
    entered.wait(|state| {
        let engine = &mut state.worker.engine;
        posted.retain(|&id| {
            let report = engine.take_report(id);
            if let Some(failure) = report.as_ref().and_then(|it| it.failure.clone()) {
                outcome = outcome.clone().and(Err(error_of(*failure)));
            }
            report.is_none()
        });
        if outcome.is_err() {
            posted.iter().for_each(|&id| _ = engine.cancel(id));
        }
        Step::from(posted.is_empty().then_some(()))
    });
    outcome.map(|()| heard)
}
