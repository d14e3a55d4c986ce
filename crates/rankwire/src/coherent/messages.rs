//! Sends and receives of coherent buffers.

use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use rankwire_core::{Pattern, RequestId};

use super::versions::{Site, Versions};
use super::{Coherent, Place, lock, no_data, unique};
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::p2p::{BLOCKING, Call, NONBLOCKING};
use crate::progress::{Activity, Step, Worker};
use crate::request::Held;
use crate::{Communicator, Error, ErrorKind, Request, Result, Source, Status, Tag};

/// From this size, a GPU's copy within a node beats the CPU's, even if processes share the GPU and
/// pay 140 µs for the turn.
const GPU_COPY_FROM: usize = 2 << 20;

impl Communicator {
    /// Sends the newest version of a coherent buffer from a current copy, and moves none.
    ///
    /// Where the host and a GPU both have it, a message of 2 MiB or more leaves from the GPU if it
    /// goes through shared memory. Any other leaves from the host. Any receive may take it.
    pub fn send_coherent<T: Pod>(
        &self,
        buffer: &Coherent<T>,
        to: usize,
        tag: u32,
    ) -> Result<Status> {
        let context = &*self.context;
        context.send(&mut buffer.outgoing(context, to), to, tag, BLOCKING)
    }

    /// Starts [`send_coherent`](Self::send_coherent). Other clones may be read and sent meanwhile.
    pub fn isend_coherent<T: Pod + Send + Sync>(
        &self,
        buffer: Arc<Coherent<T>>,
        to: usize,
        tag: u32,
    ) -> Request<Arc<Coherent<T>>> {
        let (context, mut held) = (&self.context, Held::new(buffer, false));
        let mut loan = held.get().outgoing(context, to);
        let (request_state, has_more) = context.start_send(&mut loan, to, tag, NONBLOCKING);
        Request::new(held, has_more.then_some(context), request_state)
    }

    /// Receives a message of exactly the buffer's length at `place`, its only current copy after.
    ///
    /// A receive that no message matched changes nothing. After any other failure that copy is not
    /// current, and the others are as they were.
    pub fn recv_coherent<'a, T: Pod>(
        &self,
        buffer: &mut Coherent<T>,
        place: impl Into<Place<'a>>,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        let context = &*self.context;
        let ((pattern, mut loan), target) =
            buffer.inbound(context, place.into(), from.into(), tag.into())?;
        let mut entered = context.progress.enter();
        let id = entered.worker.receive(pattern, &mut loan);
        let outcome = context.finish(&mut entered, id);
        target.record(context, outcome)
    }

    /// Starts [`recv_coherent`](Self::recv_coherent). If it is cancelled, nothing has changed.
    pub fn irecv_coherent<'a, T: Pod + Send + Sync>(
        &self,
        buffer: Coherent<T>,
        place: impl Into<Place<'a>>,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<Coherent<T>> {
        let mut held = Held::new(buffer, false);
        match held.get().inbound(&self.context, place.into(), from.into(), tag.into()) {
            Ok((inbound, target)) => {
                let (context, inbound) = (Arc::clone(&self.context), Some(inbound));
                let receive = Receive { context, inbound, id: None, target };
                Request::start(held, &self.context, Box::new(receive))
            }
            Err(error) => Request::failed(held, error),
        }
    }
}

impl<T: Pod> Coherent<T> {
    fn outgoing(&self, context: &Context, to: usize) -> Result<Loan> {
        let peer = context.members.in_job(to)?;
        let prefers_gpu = self.bytes() >= GPU_COPY_FROM
            && context.progress.enter().worker.engine.limits_for(peer).one_node;
        let source = lock(&self.versions).source(!prefers_gpu).ok_or_else(no_data)?;
        lock(&self.copies).lend(source)
    }

    fn inbound(
        &mut self,
        context: &Context,
        place: Place<'_>,
        from: Source,
        tag: Tag,
    ) -> Result<((Pattern, Loan), Target)> {
        let mut call = Call::receive(from, tag);
        call.len = self.bytes();
        let (pattern, site) = (call.pattern(context)?, place.site());
        let copies = unique(&mut self.copies);
        let loan =
            call.explain(context, copies.allocate(place).and_then(|()| copies.lend_mut(site)))?;
        Ok(((pattern, loan), Target { call, site, versions: self.versions.clone() }))
    }
}

/// The copy that a receive writes. Nobody can look at its buffer until the receive has ended.
struct Target {
    call: Call,
    site: Site,
    versions: Arc<Mutex<Versions>>,
}

impl Target {
    /// Enters the end of the receive in the books.
    fn record(&self, context: &Context, outcome: Result<Status>) -> Result<Status> {
        let outcome = outcome.and_then(|status| self.call.explain(context, self.filled_by(status)));
        match outcome.as_ref().map_err(Error::kind) {
            Ok(_) => lock(&self.versions).written(self.site),
            Err(ErrorKind::Cancelled | ErrorKind::PeerFinalized | ErrorKind::Finalized) => {}
            Err(_) => lock(&self.versions).spoiled(self.site),
        }
        outcome
    }

    fn filled_by(&self, status: Status) -> Result<Status> {
        let (bytes, wanted) = (status.bytes(), self.call.len);
        if bytes == wanted {
            return Ok(status);
        }
        let text = format!(
            "the message of {bytes} bytes from rank {} does not fill a coherent buffer of {wanted} \
             bytes; give both ends the same length",
            status.peer()
        );
        Err(Error::new(ErrorKind::Mismatch, text).with_status(status))
    }
}

/// A receive that keeps the books when it ends, however its request is waited for.
struct Receive {
    context: Arc<Context>,
    /// Until it is posted.
    inbound: Option<(Pattern, Loan)>,
    id: Option<RequestId>,
    target: Target,
}

impl Activity for Receive {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        if let Some((pattern, mut loan)) = self.inbound.take() {
            self.id = Some(worker.receive(pattern, &mut loan));
        }
        let outcome =
            self.id.and_then(|id| Call::take_outcome(&self.context, &mut worker.engine, id));
        outcome.map(|outcome| self.target.record(&self.context, outcome)).into()
    }

    fn is_point_to_point(&self) -> bool {
        true
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        self.id.is_some_and(|id| worker.engine.cancel(id))
    }
}
