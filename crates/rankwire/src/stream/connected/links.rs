//! The flags of connected messages, and the CPU's part: it relays, and frees a stream that would
//! otherwise wait for ever.
//!
//! The sender's stream sets `ready` and takes `done`. The receiver's takes `ready`, copies, and sets
//! `done`. For a relayed message the CPU plays the other stream, with the relay as its buffer.

use std::ptr::with_exposed_provenance;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use gpu_attr::Attributes;
use gpu_mem::Direct;
use netmod_shm::SharedBuffer;
use rankwire_core::{Envelope, Failure, Pattern, RequestId};

use crate::buffer::{Loan, Span, host_span};
use crate::p2p::{NONBLOCKING, error_of};
use crate::progress::{Activity, Step, Worker};
use crate::stream::keeper;
use crate::{Error, ErrorKind, Result, Status};

/// The words of one message, in pinned memory that starts as zeros.
#[repr(C, align(64))]
pub(super) struct Flags {
    pub ready: AtomicU64,
    pub done: AtomicU64,
    /// For the sender and the receiver: its stream has run its last step.
    has_left: [AtomicU64; 2],
}

/// The flags of one rank's messages. A peer that is a thread of this process shares their ownership.
pub(super) struct FlagPages {
    _pin: Box<dyn Send + Sync>,
    pages: SharedBuffer,
}

static PAGES: Mutex<Vec<(usize, Weak<FlagPages>)>> = Mutex::new(Vec::new());

impl FlagPages {
    pub fn new(direct: &dyn Direct, count: usize) -> Result<Arc<Self>> {
        let len = (count.max(1) * size_of::<Flags>()).next_multiple_of(rustix::param::page_size());
        let pages = SharedBuffer::new(len).map_err(Error::of_fault)?;
        // SAFETY: these are whole pages, which are dropped after their pin.
        let _pin = unsafe { direct.pin(pages.address(), len) }.map_err(Error::of_fault)?;
        let (address, made) = (pages.address(), Arc::new(Self { _pin, pages }));
        let mut all = PAGES.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, pages)| pages.strong_count() > 0);
        all.push((address, Arc::downgrade(&made)));
        Ok(made)
    }

    pub fn find(address: usize) -> Option<Arc<Self>> {
        let all = PAGES.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter(|it| it.0 == address).find_map(|(_, pages)| pages.upgrade())
    }

    pub fn span(&self) -> Span {
        // SAFETY: it is host memory, whose span is only located and cut.
        unsafe { host_span(self.pages.address(), self.pages.len()) }
    }
}

/// One end of a message.
pub(super) struct Link {
    pub is_receive: bool,
    /// Its peer, and the id and tag of its bytes.
    pub envelope: Envelope,
    /// The address of its [`Flags`].
    pub flags: usize,
    /// The address and length of its pinned copy, unless the receiver's stream pulls it.
    pub relay: Option<(usize, usize)>,
}

impl Link {
    pub fn flags(&self) -> &Flags {
        // SAFETY: the `Links` keep the memory, of which any bytes are valid.
        unsafe { &*with_exposed_provenance(self.flags) }
    }

    /// The flag that this end's stream takes, and the one that it sets.
    fn awaited_and_set(&self) -> [&AtomicU64; 2] {
        let Flags { ready, done, .. } = self.flags();
        if self.is_receive { [ready, done] } else { [done, ready] }
    }

    /// Says that this end's stream has run its last step.
    pub fn leave(&self) {
        self.has_left(self.is_receive).store(1, SeqCst);
    }

    /// Whether the peer's stream copies from this rank's memory.
    fn is_pulled(&self) -> bool {
        !self.is_receive && self.relay.is_none()
    }

    fn has_left(&self, is_receiver: bool) -> &AtomicU64 {
        &self.flags().has_left[usize::from(is_receiver)]
    }
}

pub(super) struct Links {
    pub all: Vec<Link>,
    rank: usize,
    error: OnceLock<Error>,
    has_closed: AtomicBool,
    /// A peer that copies from this rank has finalized, and its stream may yet do so.
    is_deserted: AtomicBool,
    /// The flags and the relays.
    _memory: Vec<Box<dyn Send + Sync>>,
}

impl Links {
    pub fn new(rank: usize, all: Vec<Link>, memory: Vec<Box<dyn Send + Sync>>) -> Self {
        let (error, has_closed, is_deserted) = Default::default();
        Self { all, rank, error, has_closed, is_deserted, _memory: memory }
    }

    pub fn check(&self) -> Result<()> {
        self.watch();
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    fn fail(&self, error: Error) {
        self.error.get_or_init(|| error.during(format_args!("rank {}: connected step", self.rank)));
    }

    /// Says that this rank's stream has run its last step.
    pub fn close(&self) {
        self.watch();
        self.all.iter().for_each(Link::leave);
        self.has_closed.store(true, SeqCst);
    }

    /// Whether no peer's stream copies from this rank's memory any more. An error means that this
    /// will never be known.
    pub fn is_released(&self) -> Result<bool> {
        let mut pulled = self.all.iter().filter(|link| link.is_pulled());
        let have_left = pulled.all(|link| link.has_left(true).load(SeqCst) != 0);
        if self.is_deserted.load(SeqCst) {
            let text = "a peer has finalized before it freed its end, so the buffer is leaked";
            return Err(Error::new(ErrorKind::PeerFailed, text));
        }
        self.check().map(|()| have_left)
    }

    /// Lets the stream pass each wait that nobody else will end. A step that needed that has failed.
    fn watch(&self) {
        for link in &self.all {
            if link.has_left(!link.is_receive).load(SeqCst) != 0 {
                let [awaited, set] = link.awaited_and_set();
                // Once this end has left, the other one sets that flag to free its own stream.
                if set.load(SeqCst) != 0 && link.has_left(link.is_receive).load(SeqCst) == 0 {
                    let text = "the other end has left, or has made fewer steps than this one";
                    self.fail(Error::new(ErrorKind::PeerFailed, text));
                }
                awaited.store(1, SeqCst);
            }
        }
    }
}

/// Serves the links until they are closed, or the rank finalizes.
pub(super) struct Service {
    links: Arc<Links>,
    /// By link: its request, and whether a receive's relay is free.
    states: Vec<(Option<RequestId>, bool)>,
    is_cancelled: bool,
}

impl Service {
    pub fn new(links: &Arc<Links>) -> Self {
        let states = vec![(None, true); links.all.len()];
        Self { links: Arc::clone(links), states, is_cancelled: false }
    }

    /// Returns whether it moved.
    fn relay(&mut self, worker: &mut Worker, index: usize, is_ending: bool) -> bool {
        let (link, (request, is_free)) = (&self.links.all[index], &mut self.states[index]);
        let (Some((address, len)), [awaited, set]) = (link.relay, link.awaited_and_set()) else {
            return false;
        };
        if let Some(id) = *request {
            if is_ending {
                worker.engine.cancel(id);
            }
            let Some(report) = worker.engine.take_report(id) else { return false };
            *request = None;
            match report.failure.map(|it| *it) {
                None => awaited.store(1, SeqCst),
                // The receive was posted before anyone knew of another step.
                Some(Failure::Cancelled | Failure::PeerFinalized) if link.is_receive => {
                    link.has_left(false).store(1, SeqCst);
                }
                Some(failure) => {
                    self.links.fail(error_of(failure));
                    link.has_left(!link.is_receive).store(1, SeqCst);
                }
            }
            return true;
        }
        let has_left = link.has_left(!link.is_receive).load(SeqCst) != 0;
        if has_left || !(std::mem::take(is_free) && link.is_receive || set.swap(0, SeqCst) != 0) {
            return false;
        }
        // SAFETY: the relay is host memory, which the stream leaves alone until `awaited` is set.
        let mut loan = unsafe { Loan::known(address, len, Attributes::HOST) };
        let Envelope { communicator, peer, tag } = link.envelope;
        *request = Some(match link.is_receive {
            true => worker
                .receive(Pattern { communicator, source: Some(peer), tag: Some(tag) }, &mut loan),
            false => worker.start_send(link.envelope, &mut loan, NONBLOCKING),
        });
        worker.engine.flush();
        true
    }
}

impl Activity for Service {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let links = Arc::clone(&self.links);
        let is_ending = self.is_cancelled || links.has_closed.load(SeqCst);
        let mut has_moved = false;
        for (index, link) in links.all.iter().enumerate() {
            has_moved |= self.relay(worker, index, is_ending);
            let (peer, has_left) = (link.envelope.peer, link.has_left(!link.is_receive));
            if let Some(fault) = worker.engine.fault_of(peer) {
                links.fail(Error::of_fault(fault));
                has_left.store(1, SeqCst);
            } else if link.relay.is_none()
                && worker.engine.has_finalized(peer)
                && has_left.load(SeqCst) == 0
            {
                links.is_deserted.fetch_or(link.is_pulled(), SeqCst);
                has_left.store(1, SeqCst);
            }
        }
        links.watch();
        let is_needed = !self.is_cancelled && matches!(links.is_released(), Ok(false));
        match is_ending && !is_needed && self.states.iter().all(|(request, _)| request.is_none()) {
            true => Step::Done(Ok(Status::blank(0))),
            false if has_moved => Step::Moved,
            false => Step::Polling,
        }
    }

    fn cancel(&mut self, _worker: &mut Worker) -> bool {
        self.is_cancelled = true;
        false
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let relayed = self.links.all.iter().filter(|link| link.relay.is_some());
        relayed.for_each(|link| link.has_left(!link.is_receive).store(1, SeqCst));
        // Unpinning waits for the GPU, so the last reference goes on the keeper's thread.
        let nothing = Arc::new(Links::new(0, vec![], vec![]));
        let mut links = Some(std::mem::replace(&mut self.links, nothing));
        keeper::repeat(move || {
            links.iter().for_each(|links| links.watch());
            let closed = links.take_if(|links| links.has_closed.load(SeqCst));
            closed.map(|links| keeper::free_when_idle(move || drop(links))).is_some()
        });
    }
}
