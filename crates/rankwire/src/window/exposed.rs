//! This rank's side of a window: the memory that it exposes, and the work that serves it.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use gpu_attr::Attributes;
use rankwire_core::rma::{self, Lock, Place, Rule, Target, Update, Wait};
use spin::mutex::SpinMutex;

use super::Bytes;
use super::control::Control;
use crate::buffer::{Span, host_span};
use crate::collective::{Kernel, Operator, Reducer, Workshop};
use crate::progress::{Activity, Step, Worker};
use crate::{Error, Result, Status};

/// Gives a binding's own operation for a number, which is 256 or more.
pub type Operations = fn(u32) -> Option<Reducer<u8>>;

/// Memory that holds a [`Control`], in this process or in a peer's.
pub(super) struct ControlMemory {
    control: NonNull<Control>,
    _owner: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: a `Control` is only atomics.
unsafe impl Send for ControlMemory {}
// SAFETY: as above.
unsafe impl Sync for ControlMemory {}

impl ControlMemory {
    /// One that the node's other ranks can map, if that is wanted and can be had.
    pub fn new(is_shared: bool) -> Self {
        Control::note_process();
        let shared = is_shared.then(|| netmod_shm::SharedBuffer::new(size_of::<Control>()).ok());
        // SAFETY: each owner keeps a `Control` there, which is zeros on a page or its default.
        unsafe {
            match shared.flatten() {
                Some(page) => Self::at(page.address(), Some(Arc::new(page))),
                None => {
                    let own = Arc::<Control>::default();
                    Self::at(Arc::as_ptr(&own).expose_provenance(), Some(own))
                }
            }
        }
    }

    /// # Safety
    /// A `Control` lies at `address` for as long as this value is used.
    pub unsafe fn at(address: usize, owner: Option<Arc<dyn Send + Sync>>) -> Self {
        let control = NonNull::new(std::ptr::with_exposed_provenance_mut(address));
        Self { control: control.expect("it is mapped"), _owner: owner }
    }

    pub fn address(&self) -> usize {
        self.control.as_ptr().expose_provenance()
    }
}

impl std::ops::Deref for ControlMemory {
    type Target = Control;

    #[inline(always)]
    fn deref(&self) -> &Control {
        // SAFETY: the promise of whoever made it.
        unsafe { self.control.as_ref() }
    }
}

/// What a rank exposes.
pub(super) struct Own {
    pub control: ControlMemory,
    /// `None` in a dynamic window, whose offsets are addresses.
    pub memory: Option<Span>,
    /// A dynamic window's memory, by address.
    attached: Mutex<BTreeMap<usize, Span>>,
    operations: Operations,
}

impl Own {
    pub fn new(control: ControlMemory, memory: Option<Span>, operations: Operations) -> Self {
        Self { control, memory, attached: Mutex::default(), operations }
    }

    fn attached(&self) -> std::sync::MutexGuard<'_, BTreeMap<usize, Span>> {
        self.attached.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn attach(&self, memory: Span) -> Result<()> {
        let (mut attached, end) = (self.attached(), memory.address() + memory.len());
        let before = attached.range(..end).next_back();
        if before.is_some_and(|(start, other)| start + other.len() > memory.address())
            && !memory.is_empty()
        {
            return Err(Error::invalid(
                "the memory overlaps some that is attached; detach that first",
            ));
        }
        let entry = attached.entry(memory.address()).or_insert(memory);
        *entry = if entry.is_empty() { memory } else { *entry };
        Ok(())
    }

    pub fn detach(&self, address: usize) -> Result<()> {
        let missing = || Error::invalid(format!("no memory is attached at {address:#x}"));
        self.attached().remove(&address).map(drop).ok_or_else(missing)
    }

    fn locate_attached(&self, place: &Place) -> Option<Bytes> {
        let (attached, touched) = (self.attached(), place.touched()?);
        let around = |address: usize| attached.range(..=address).next_back().map(|(_, span)| *span);
        if let Some(bytes) = around(touched.start).and_then(|it| place.within(it, it.address())) {
            return Some(bytes);
        }
        // The bytes may lie in several pieces of host memory, and one block in some that touch.
        let holds = |block: std::ops::Range<usize>| {
            let end_of_piece = |&start: &usize| {
                let piece = around(start).filter(|it| !it.is_device())?;
                Some(piece.address() + piece.len()).filter(|&end| end > start)
            };
            std::iter::successors(Some(block.start), end_of_piece).any(|end| end >= block.end)
        };
        // SAFETY: every byte that the place picks is attached host memory, and no other is used.
        let hull = unsafe { host_span(touched.start, touched.len()) };
        place.all_blocks(holds).then(|| place.within(hull, touched.start))?
    }

    /// The operator that an update needs, if it needs one. `None` if there is no such operator.
    #[inline(always)]
    pub fn operator(&self, update: Update) -> Option<Option<Operator>> {
        let Rule::Combine(number) = update.rule else { return Some(None) };
        let operator = match number {
            ..Operator::BUILT_IN => Operator::numbered(number)?,
            _ => Operator::new((self.operations)(number)?),
        };
        usize::from(update.element).is_multiple_of(operator.element()).then_some(Some(operator))
    }
}

/// Carries out the operations that come in messages.
pub(super) struct Server {
    window: Served,
    communicator: u32,
    rank: u32,
    target: Option<Target<Attributes>>,
    is_closing: bool,
}

struct Served {
    own: Arc<Own>,
    workshop: Arc<SpinMutex<Workshop>>,
    kernel: Option<Kernel>,
    /// An origin has asked in vain for a lock, in this turn.
    has_refused_lock: bool,
}

impl Server {
    /// `rank` is this one's in the job.
    pub fn new(
        own: Arc<Own>,
        workshop: Arc<SpinMutex<Workshop>>,
        communicator: u32,
        rank: u32,
    ) -> Self {
        let window = Served { own, workshop, kernel: None, has_refused_lock: false };
        Self { window, communicator, rank, target: None, is_closing: false }
    }
}

impl Activity for Server {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let (engine, request) = (&mut worker.engine, worker.advancing.expect("it has a request"));
        let target = self
            .target
            .get_or_insert_with(|| Target::new(engine, self.communicator, self.rank, request));
        let wait = target.advance(engine, &mut self.window);
        // The lock's holder may be dead, or its unlock revoked. The origin's operations must not
        // go on without the lock, so the window ends for all.
        if std::mem::take(&mut self.window.has_refused_lock)
            && engine.has_trouble()
            && engine.trouble_in(self.communicator).is_some()
        {
            engine.revoke(self.communicator);
            target.close(engine);
            return Step::Moved;
        }
        match wait {
            None if self.is_closing || engine.fault().is_some() => {
                target.close(engine);
                Step::Done(Ok(Status::blank(0)))
            }
            None | Some(Wait::Messages) => Step::Parked,
            Some(Wait::Polling) => Step::Polling,
            Some(Wait::Nothing) => Step::Moved,
        }
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        self.target.iter_mut().for_each(|target| target.close(&mut worker.engine));
        self.is_closing = true;
        false
    }
}

impl rma::Exposed<Attributes> for Served {
    #[inline]
    fn locate(&self, place: &Place) -> Option<Bytes> {
        self.own
            .memory
            .map_or_else(|| self.own.locate_attached(place), |memory| place.within(memory, 0))
    }

    fn try_lock(&mut self, lock: Lock) -> bool {
        let is_taken = self.own.control.try_lock(lock);
        self.has_refused_lock |= !is_taken;
        is_taken
    }

    fn unlock(&mut self, lock: Lock) {
        self.own.control.unlock(lock);
    }

    fn signal(&mut self) {
        self.own.control.signal();
    }

    fn update(
        &mut self,
        place: &Place,
        memory: &Bytes,
        update: Update,
        operand: &[u8],
        old: Option<&mut [u8]>,
    ) -> bool {
        let Some(operator) = self.own.operator(update) else { return false };
        // SAFETY: both are host memory, borrowed for the call, and only `old` is written.
        let span = |start: *const u8, len| unsafe { host_span(start.expose_provenance(), len) };
        let (operand, old) =
            (span(operand.as_ptr(), operand.len()), old.map(|it| span(it.as_mut_ptr(), it.len())));
        self.own.control.update((place, memory), (update, operator.as_ref()), operand, old);
        true
    }

    fn room_on_gpu(&mut self, memory: &Span, update: Update) -> Option<Span> {
        let kernel =
            Kernel::prepare(&mut self.workshop.lock(), &self.own.operator(update)??, *memory)?;
        Some(self.kernel.insert(kernel).room(memory.len()))
    }

    fn run_kernel(&mut self, memory: Option<Span>, update: Update) -> Option<bool> {
        let workshop = &mut *self.workshop.lock();
        let is_done = match (&mut self.kernel, memory, self.own.operator(update).flatten()) {
            (Some(kernel), Some(memory), Some(operator)) => {
                kernel.run(workshop, &operator, memory)?
            }
            _ => false,
        };
        self.kernel.take().into_iter().for_each(|kernel| kernel.release(workshop));
        Some(is_done)
    }
}
