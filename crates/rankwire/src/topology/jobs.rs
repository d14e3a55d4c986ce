//! Inter-communicators whose ranks are of several jobs, and may not know each other yet.

use bytemuck::Zeroable;
use rustc_hash::FxHashSet;

use super::inter::chained;
use crate::communicator::Members;
use crate::job::{Contact, error_of_socket};
use crate::{Communicator, Error, ErrorKind, Result};

/// Which group comes first, if they are merged as equals.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    First,
    Second,
    Either,
}

/// A leader's message starts with a random number. The greater is that of the first group, and both
/// together tell the call's messages from those of any other.
type Ticket = u64;

impl Side {
    fn ticket(self) -> Result<Ticket> {
        let random = u128::from_ne_bytes(netmod_tcp::random().map_err(error_of_socket)?) as Ticket;
        Ok(match self {
            Self::First => random | 1 << 63,
            Self::Second => random >> 1,
            Self::Either => random,
        })
    }
}

impl Communicator {
    /// Makes the inter-communicator with another group, which makes the same call. The leader's
    /// `swap` gives a message to the other leader, and returns that one's.
    pub(crate) fn connect_jobs(
        &self,
        leader: usize,
        side: Side,
        swap: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        self.refuse_inter("the local communicator")?;
        // A rank that cannot listen takes part too, so that all of both groups fail.
        let (own, mut local) = (self.membership.contact(), vec![Contact::zeroed(); self.size()]);
        let contacts = bytemuck::cast_slice_mut::<_, u8>(&mut local);
        self.allgather(bytemuck::bytes_of(own.as_ref().unwrap_or(&Contact::zeroed())), contacts)?;
        let news = self.hear_from(leader, || {
            let ticket = side.ticket()?.to_le_bytes();
            Ok([&ticket[..], &swap(&[&ticket[..], contacts].concat())?].concat())
        });
        let news = own.and(news)?;
        let (tickets, remote) = news.split_at_checked(2 * size_of::<Ticket>()).unwrap_or_default();
        let remote: &[Contact] = bytemuck::try_cast_slice(remote).unwrap_or_default();
        if remote.is_empty() || local.iter().chain(remote).any(|it| *it == Contact::zeroed()) {
            let text = "a rank cannot listen for other jobs, and its own error says why";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let [ours, theirs] = bytemuck::pod_read_unaligned(tickets);
        let [ours, theirs] = [ours, theirs].map(Ticket::from_le_bytes);

        // Each rank is in touch with some of the other group, and both ends know with which.
        let (rank, size) = (self.rank(), self.size());
        let watched = (rank..remote.len()).step_by(size).chain([rank % remote.len()]);
        let remote = self.membership.introduce(remote, watched)?;
        let distinct: FxHashSet<u32> = self.context.members.iter().chain(remote.clone()).collect();
        if distinct.len() < size + remote.len() {
            return Err(Error::invalid("a rank is in both groups"));
        }
        let (groups, is_first) =
            ([self.context.members.clone(), Members::listed(remote)], ours > theirs);
        let both = chained(&groups[usize::from(!is_first)], &groups[usize::from(is_first)]);
        let both = self.found_alone("connect", &both, ours ^ theirs)?.expect("it is a member");
        let made = self.between(self.first_worker(), both.context.id, groups, is_first);
        Ok(made.expect("both groups have members"))
    }

    /// Gives every rank the leader's outcome.
    fn hear_from(&self, leader: usize, work: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let outcome = (self.rank() == leader).then(work);
        let (mut has_failed, mut bytes) = match &outcome {
            Some(Err(error)) => (1, error.to_string().into_bytes()),
            Some(Ok(bytes)) => (0, bytes.clone()),
            None => (0, Vec::new()),
        };
        let mut head = [has_failed, bytes.len()];
        self.broadcast(&mut head, leader)?;
        has_failed = head[0];
        bytes.resize(head[1], 0);
        self.broadcast(&mut bytes, leader)?;
        outcome.unwrap_or_else(|| match has_failed {
            0 => Ok(bytes),
            _ => {
                let text = format!("rank {leader}: {}", String::from_utf8_lossy(&bytes));
                Err(Error::new(ErrorKind::Mismatch, text))
            }
        })
    }

    /// Ends this communicator's tie to other jobs, if it has one, which is a collective. Once no
    /// communicator has ranks of both, neither job is affected by the other's end.
    #[doc(hidden)]
    pub fn disconnect(&self) -> Result<()> {
        if !self.spans_jobs() {
            return Ok(());
        }
        let met = self.barrier();
        self.membership.flush_to(&self.context.whole().members);
        self.context.progress.enter().worker.engine.disconnect(self.context.id);
        // A rank that has finalized has nothing more to send.
        met.or_else(
            |error| if error.kind() == ErrorKind::PeerFinalized { Ok(()) } else { Err(error) },
        )
    }

    pub(super) fn spans_jobs(&self) -> bool {
        self.context.id >= rankwire_core::FIRST_SHARED_ID
            && self.membership.spans_jobs(&self.context.whole().members)
    }

    /// A number for each rank's node, of both groups if there are two. They are the same on all.
    pub(crate) fn nodes_of_members(&self) -> impl Iterator<Item = usize> {
        let mut numbers = rustc_hash::FxHashMap::default();
        self.context.whole().members.iter().map(move |peer| {
            let unused = numbers.len();
            *numbers.entry(self.membership.node_of(peer)).or_insert(unused)
        })
    }

    /// A number for this rank's node, which no other node of any job has.
    #[doc(hidden)]
    pub fn node_among_jobs(&self) -> u64 {
        self.membership.node_of(self.membership.rank as u32)
    }
}
