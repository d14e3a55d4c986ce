//! Joins packets, fragments and registrations into a [`Transport`].

use gpu_attr::Attributes;
use rankwire_core::{
    Exposure, Fault, Fragment, Limits, MAX_HEAD, Posted, Reason, Registration, Remote, Sink, Sleep,
    Span, Transport,
};

use crate::fabric::{Completion, Failure, Offering};
use crate::fragments::Fragments;
use crate::inbox::Inbox;
use crate::message::{EAGER, Header, PREFIX};
use crate::outbox::Outbox;
use crate::registry::Registry;
use crate::siblings::OwnedLink;
use crate::{Config, Provider};

/// Providers claim more, but some count bytes in 32 bits, and the kernel's copies stop near 2 GiB.
const MAX_FRAGMENT: usize = 1 << 30;
/// Over loopback, larger fragments were no faster, and ones of 320 KiB up to a quarter slower.
const TCP_FRAGMENT: usize = 1 << 20;
/// Lets a GPU fill or empty one fragment of a 1 MiB message while the kernel copies another.
const STAGED_TCP_FRAGMENT: usize = 320 << 10;

/// Shorter puts and gets share a message, where each of the provider's would cost a system call.
const TCP_ACCESS_FROM: usize = 8 << 10;

/// More than the injected messages that can be under way to a peer when it dies.
const MOST_NAMELESS_FAILURES: u32 = 1 << 16;

/// The libfabric transport of one rank.
pub struct OfiTransport {
    /// Dropped first: closing the endpoint is what makes the provider let go of all memory.
    link: OwnedLink,
    outbox: Outbox,
    inbox: Inbox,
    fragments: Fragments,
    registry: Registry,
    completions: Vec<Completion>,
    /// Counts the failures in a row that named no operation.
    nameless_failures: u32,
    limits: Limits,
    provider: Provider,
}

impl OfiTransport {
    pub(crate) fn new(link: OwnedLink, provider: Provider, config: &Config) -> Result<Self, Fault> {
        let offering = &link.fabric.offering;
        let fragment =
            |tcp| offering.max_message.min(if offering.is_tcp() { tcp } else { MAX_FRAGMENT });
        let limits = Limits {
            inject: offering.inject_size.saturating_sub(Header::LEN + PREFIX + MAX_HEAD).min(EAGER),
            eager: EAGER,
            bulk: fragment(TCP_FRAGMENT),
            staged_bulk: fragment(STAGED_TCP_FRAGMENT),
            hmem: config.hmem && offering.hmem,
            one_node: false,
            offer_from: usize::MAX,
            mapped_offer_from: usize::MAX,
            access_from: match (offering.rma, offering.is_tcp()) {
                (false, _) => usize::MAX,
                (true, true) => TCP_ACCESS_FROM,
                (true, false) => 1,
            },
            access_below: usize::MAX,
            coalesces: true,
        };
        // Buffers are used in turn, so fewer are warmer; over plain TCP the rest waits in sockets.
        let is_plain_tcp = offering.is_tcp() && offering.provider == offering.core();
        let wanted = if is_plain_tcp { 4 + 2 * link.size } else { usize::MAX };
        // Packets and fragments each get a share of the provider's queues that the other cannot take.
        let slots = wanted.min(offering.receive_depth / 2).clamp(1, Inbox::OPERATIONS);
        let mut transport = Self {
            outbox: Outbox::new(link.rank, link.size, offering.send_depth / 2),
            inbox: Inbox::new(link.size, slots),
            fragments: Fragments::new(
                link.size,
                offering.send_depth / 2,
                offering.receive_depth.saturating_sub(slots),
            ),
            registry: Registry::new(config, limits.hmem),
            completions: Vec::new(),
            nameless_failures: 0,
            limits,
            provider,
            link,
        };
        transport.inbox.post(&mut transport.link)?;
        Ok(transport)
    }

    /// The provider in use.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// Whether a fragment is under way, or waits for the provider to take it.
    #[inline]
    pub(crate) fn is_moving_fragments(&self) -> bool {
        !self.fragments.is_empty()
            || self.link.watch.has_stalls()
            || self.fragments.was_receive_refused()
            || !self.outbox.is_drained()
    }

    /// Sends a fragment, or with `access` writes or reads it.
    fn post_fragment(
        &mut self,
        fragment: &Fragment<Attributes>,
        access: Option<(Remote, bool)>,
    ) -> Result<Posted, Fault> {
        let (descriptor, _entered) = self.registry.enter_for(fragment)?;
        let (link, peer) = (&mut *self.link, fragment.peer);
        let posted = if link.is_untried(peer) {
            self.outbox.try_connection(link, peer).map(|()| Posted::Busy)
        } else if access.is_some() {
            self.fragments.send(link, fragment, descriptor, access)
        } else {
            // On a single connection, packets that were left behind would wait for the whole fragment.
            let flushed = self.outbox.flush_peer(link, peer);
            flushed.and_then(|_| self.fragments.send(link, fragment, descriptor, None))
        };
        posted.or_else(|fault| link.blame(peer, fault))
    }

    /// Loses the peer of a failed operation, which then counts as complete, unless it is final.
    #[cold]
    fn outlive(&mut self, failure: Failure) -> Result<(), Fault> {
        let (operation, fault) = (failure.operation, self.fault(failure));
        let peer = match operation {
            _ if !self.link.keeps_going => None,
            // An injected message has no operation, so the launcher must tell whose death failed it.
            None if self.nameless_failures < MOST_NAMELESS_FAILURES => {
                self.nameless_failures += 1;
                tracing::info!("{fault}");
                return Ok(());
            }
            None => None,
            Some(operation @ ..Inbox::FIRST_OPERATION)
                if self.outbox.retry(&mut self.link, operation)? =>
            {
                tracing::info!("trying again: {fault}");
                return Ok(());
            }
            Some(operation @ Inbox::FIRST_OPERATION..Fragments::FIRST_OPERATION) => {
                self.inbox.take_broken(&self.link, operation)
            }
            Some(operation) => {
                self.completions.push(Completion { operation, len: 0 });
                match operation {
                    ..Inbox::FIRST_OPERATION => Some(self.outbox.peer_of(operation)),
                    _ => self.fragments.peer_of(operation),
                }
            }
        };
        let Some(peer) = peer else { return Err(fault) };
        self.link.blame(peer, fault).map(drop)
    }

    #[cold]
    fn report_losses(&mut self, sink: &mut dyn Sink) {
        for peer in std::mem::take(&mut self.link.losses) {
            self.outbox.forsake(&mut self.link, peer);
            self.inbox.forsake(peer);
            self.fragments.forsake(&mut self.link, peer);
            sink.peer_lost(peer);
        }
    }

    #[cold]
    fn fault(&self, Failure { operation, text }: Failure) -> Fault {
        let purpose = operation.and_then(|operation| match operation {
            ..Inbox::FIRST_OPERATION => {
                Some(format!("send to rank {}", self.outbox.peer_of(operation)))
            }
            Fragments::FIRST_OPERATION.. => self.fragments.purpose(operation),
            _ => Some("receive a message".into()),
        });
        let Offering { provider, domain, .. } = &self.link.fabric.offering;
        Fault::Transport(format!(
            "libfabric provider {provider} on {domain} failed to {}: {text}; if a rank has ended, \
             its own output says why, and otherwise FI_LOG_LEVEL=warn shows more",
            purpose.as_deref().unwrap_or("move a message")
        ))
    }
}

impl Drop for OfiTransport {
    fn drop(&mut self) {
        // If a rendezvous ends during the close, rxm answers on a connection that it has just freed.
        if !self.fragments.is_empty() && self.link.fabric.offering.is_rxm_over_verbs() {
            let _entered = self.registry.enter();
            self.fragments.wait_out(&mut self.link);
        }
    }
}

impl Transport<Attributes> for OfiTransport {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn send_packet(&mut self, peer: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault> {
        assert!(head.len() <= MAX_HEAD && payload.len() <= EAGER, "packet beyond the limits");
        let _entered = self.registry.enter();
        self.outbox
            .push(&mut self.link, peer, head, payload)
            .or_else(|it| self.link.blame(peer, it))
    }

    fn flush(&mut self) -> Result<(), Fault> {
        if self.outbox.has_queued() {
            let _entered = self.registry.enter();
            self.outbox.flush(&mut self.link)?;
        }
        Ok(())
    }

    fn register(&mut self, span: Span<Attributes>, writable: bool) -> Result<Registration, Reason> {
        self.registry.register(&mut self.link.fabric, span, writable)
    }

    fn release(&mut self, registration: Registration) {
        self.registry.release(&mut self.link.fabric, registration);
    }

    fn receive_fragment(&mut self, fragment: Fragment<Attributes>) -> Result<Posted, Fault> {
        let (descriptor, _entered) = self.registry.enter_for(&fragment)?;
        self.fragments.receive(&mut self.link, &fragment, descriptor)
    }

    fn send_fragment(&mut self, fragment: Fragment<Attributes>) -> Result<Posted, Fault> {
        self.post_fragment(&fragment, None)
    }

    fn expose(&mut self, span: Span<Attributes>) -> Option<Exposure> {
        self.registry.expose(&mut self.link.fabric, span)
    }

    fn conceal(&mut self, exposure: Exposure) {
        self.registry.conceal(&mut self.link.fabric, exposure);
    }

    fn access(
        &mut self,
        fragment: Fragment<Attributes>,
        remote: Remote,
        writes: bool,
    ) -> Result<Posted, Fault> {
        self.post_fragment(&fragment, Some((remote, writes)))
    }

    fn give_up_on(&mut self, peer: usize) {
        self.link.lose(peer);
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let _entered = self.registry.enter();
        let flushed = self.outbox.flush(&mut self.link)?;
        self.completions.clear();
        if let Err(failure) = self.link.fabric.read(&mut self.completions) {
            match failure.operation {
                Some(operation @ Inbox::FIRST_OPERATION..Fragments::FIRST_OPERATION)
                    if self.inbox.excuse(&mut self.link, operation) => {}
                _ => self.outlive(failure)?,
            }
        } else {
            self.nameless_failures = 0;
        }
        // The engine must know of a loss before the peer's fragments end.
        let has_losses = !self.link.losses.is_empty();
        if has_losses {
            self.report_losses(sink);
        }
        for &Completion { operation, len } in &self.completions {
            match operation {
                ..Inbox::FIRST_OPERATION => self.outbox.complete(&mut self.link, operation),
                Fragments::FIRST_OPERATION.. => {
                    self.fragments.complete(&mut self.link, operation, len, sink)
                }
                _ => self.inbox.complete(&mut self.link, operation, len, sink),
            }?;
        }
        let has_written_off = self.fragments.has_forsaken() && self.fragments.write_off(sink);
        self.inbox.post(&mut self.link)?;
        Ok(flushed || has_written_off || has_losses || !self.completions.is_empty())
    }

    fn is_drained(&self) -> bool {
        self.outbox.is_drained()
    }

    fn arm(&mut self) -> Sleep {
        let is_retrying = self.link.watch.has_stalls()
            || self.inbox.has_unposted()
            || self.fragments.has_forsaken()
            || self.fragments.was_receive_refused();
        if is_retrying {
            return Sleep::Timed;
        }
        if self.outbox.needs_flush() || !self.link.losses.is_empty() {
            return Sleep::NotNow;
        }
        let _entered = self.registry.enter();
        self.link.fabric.try_wait()
    }
}
