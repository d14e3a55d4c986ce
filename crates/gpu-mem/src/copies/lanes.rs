//! The lanes of a copier, made on first use, and the host ranges that they pin.

use gpu_attr::{Attributes, Backend, Placement};
use rankwire_core::{Fault, Span, Token};
use slab::Slab;

use crate::Device;
use crate::backend::{End, Ended, Job, Lane, Reduction};
use crate::strided::Rect;

/// Who is told when a job ends.
#[derive(Clone, Copy, Debug)]
pub(super) enum Client {
    Caller(Token),
    /// The relay, about its fragment of this number.
    Relay(u64),
}

/// A client whose jobs have not all ended.
struct Waiting {
    client: Client,
    jobs: usize,
    result: Result<(), Fault>,
}

/// The backend, context and device that some memory belongs to.
type Owner = (Option<Backend>, usize, Option<u32>);

fn owner(memory: &Attributes) -> Owner {
    (memory.backend(), memory.context(), memory.device())
}

struct Entry {
    lane: Box<dyn Lane>,
    device: Device,
    /// Memory with and without a context of its own can share a lane.
    owners: Vec<Owner>,
    queued: Vec<Job>,
    running: usize,
}

/// Host memory that lanes may pin.
struct Range {
    address: usize,
    len: usize,
    /// By lane: whether it took the range, once it has been asked.
    pinned: Vec<Option<bool>>,
}

#[derive(Default)]
pub(super) struct Lanes {
    entries: Vec<Entry>,
    /// Sorted by address.
    ranges: Vec<Range>,
    /// A job's token is its key here.
    clients: Slab<Waiting>,
    ended: Ended,
    /// The relay's fragments whose jobs have ended.
    pub relayed: Vec<(u64, Result<(), Fault>)>,
    calls_of_lost_lanes: u64,
    /// Whether contexts have been checked since the last flush.
    checked: bool,
}

impl Lanes {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.clients.is_empty()
    }

    pub fn driver_calls(&self) -> u64 {
        let live: u64 = self.entries.iter().map(|entry| entry.lane.driver_calls()).sum();
        live + self.calls_of_lost_lanes
    }

    /// # Safety
    /// The range stays mapped until it is removed or `self` is dropped.
    pub unsafe fn add_range(&mut self, address: usize, len: usize) -> Result<(), Fault> {
        let refused = |why| Fault::Gpu(format!("cannot pin {len} bytes at {address:#x}: {why}"));
        let page = rustix::param::page_size();
        let whole = len > 0 && address.is_multiple_of(page);
        let end = len.checked_next_multiple_of(page).and_then(|len| address.checked_add(len));
        let end = end.filter(|_| whole).ok_or_else(|| refused("give whole pages"))?;
        let at = self.ranges.partition_point(|range| range.address + range.len <= address);
        if self.ranges.get(at).is_some_and(|next| next.address < end) {
            return Err(refused("part of it is pinned already"));
        }
        self.ranges.insert(at, Range { address, len: end - address, pinned: Vec::new() });
        Ok(())
    }

    pub fn remove_range(&mut self, address: usize) {
        if let Ok(at) = self.ranges.binary_search_by_key(&address, |range| range.address) {
            self.ranges.remove(at);
            self.entries.iter_mut().for_each(|entry| entry.lane.unpin(address));
        }
    }

    /// Makes the device's lane ready, with every range pinned.
    pub fn prepare(&mut self, device: &Device) -> Result<(), Fault> {
        self.drop_lost_lanes();
        let lane = self.lane_on(device)?;
        for index in 0..self.ranges.len() {
            self.pin(lane, self.ranges[index].address, 1);
        }
        self.entries[lane].lane.prepare();
        device.load_kernels();
        Ok(())
    }

    /// Queues one or more rectangles between two spans, of which one is a GPU's.
    /// False if its lane does not reach the other.
    #[inline]
    pub fn queue(
        &mut self,
        (to, from): (&Span<Attributes>, &Span<Attributes>),
        rects: impl IntoIterator<Item = Rect>,
        is_layout: bool,
        client: Client,
    ) -> Result<bool, Fault> {
        let on_target = claim(to.attributes()) >= claim(from.attributes());
        let index = self.lane_of(if on_target { to } else { from }.attributes())?;
        let (to, from) = (self.end(index, to), self.end(index, from));
        let Entry { lane, queued, .. } = &mut self.entries[index];
        if !lane.reaches(&to) || !lane.reaches(&from) {
            return Ok(false);
        }
        let (token, before) = (Token(self.clients.vacant_key() as u64), queued.len());
        queued.extend(rects.into_iter().map(|rect| Job { to, from, rect, is_layout, token }));
        self.clients.insert(Waiting { client, jobs: queued.len() - before, result: Ok(()) });
        self.checked = true;
        Ok(true)
    }

    /// Whether the span's own lane, or for plain host memory any lane, can reduce it.
    pub fn can_reduce(&mut self, span: &Span<Attributes>) -> bool {
        match span.attributes().backend() {
            Some(_) => self.lane_of(span.attributes()).is_ok_and(|lane| self.reduces(lane, span)),
            None => {
                self.drop_lost_lanes();
                (0..self.entries.len()).any(|lane| self.reduces(lane, span))
            }
        }
    }

    fn reduces(&mut self, lane: usize, span: &Span<Attributes>) -> bool {
        let end = self.end(lane, span);
        self.entries[lane].lane.can_reduce(&end)
    }

    /// Starts a reduction, whose operands are these spans.
    pub fn reduce(
        &mut self,
        spans: [Span<Attributes>; 3],
        reduction: &Reduction,
        token: Token,
    ) -> Result<(), Fault> {
        let strongest = spans.iter().map(Span::attributes).max_by_key(|memory| claim(memory));
        let index = self.lane_of(strongest.unwrap_or(&Attributes::HOST))?;
        if let Some(span) = spans.iter().find(|span| !self.reduces(index, span)) {
            return Err(Fault::Gpu(format!(
                "{:?} cannot reduce the {} memory at {:#x} now; reduce through the host",
                self.entries[index].device,
                span.attributes().kind(),
                span.address()
            )));
        }
        let (entry, key) = (&mut self.entries[index], Token(self.clients.vacant_key() as u64));
        // SAFETY: the lane has accepted the spans, which stay allocated until reported ended.
        unsafe { entry.lane.reduce(reduction, key) }?;
        entry.running += 1;
        self.clients.insert(Waiting { client: Client::Caller(token), jobs: 1, result: Ok(()) });
        Ok(())
    }

    pub fn flush(&mut self) {
        self.checked = false;
        for entry in self.entries.iter_mut().filter(|entry| !entry.queued.is_empty()) {
            // SAFETY: the jobs were made from spans, which stay allocated until reported ended.
            unsafe { entry.lane.start(&mut entry.queued) };
            entry.running += entry.queued.len();
            entry.queued.clear();
        }
    }

    pub fn poll(&mut self, ended: &mut Ended) {
        for entry in self.entries.iter_mut().filter(|entry| entry.running > 0) {
            let before = self.ended.len();
            entry.lane.poll(&mut self.ended);
            entry.running -= self.ended.len() - before;
        }
        for (key, result) in self.ended.drain(..) {
            let waiting = &mut self.clients[key.0 as usize];
            waiting.jobs -= 1;
            if waiting.result.is_ok() {
                waiting.result = result;
            }
            if waiting.jobs > 0 {
                continue;
            }
            let Waiting { client, result, .. } = self.clients.remove(key.0 as usize);
            match client {
                Client::Caller(token) => ended.push((token, result)),
                Client::Relay(fragment) => self.relayed.push((fragment, result)),
            }
        }
    }

    /// A new context can get a destroyed one's handle, and pins die with their context.
    fn drop_lost_lanes(&mut self) {
        while let Some(index) = self.entries.iter().position(|entry| entry.lane.is_lost()) {
            let mut entry = self.entries.remove(index);
            // SAFETY: as in `flush`. A lost lane fails its jobs at once.
            unsafe { entry.lane.start(&mut entry.queued) };
            entry.lane.poll(&mut self.ended);
            self.calls_of_lost_lanes += entry.lane.driver_calls();
            self.ranges.iter_mut().for_each(|range| range.pinned.clear());
        }
    }

    fn lane_of(&mut self, memory: &Attributes) -> Result<usize, Fault> {
        if !self.checked {
            self.drop_lost_lanes();
        }
        let owner = owner(memory);
        if let Some(index) = self.entries.iter().position(|entry| entry.owners.contains(&owner)) {
            return Ok(index);
        }
        let index = self.lane_on(&Device::of(memory)?)?;
        self.entries[index].owners.push(owner);
        Ok(index)
    }

    fn lane_on(&mut self, device: &Device) -> Result<usize, Fault> {
        let name = |device: &Device| (device.backend(), device.context(), device.ordinal());
        if let Some(index) = self.entries.iter().position(|e| name(&e.device) == name(device)) {
            return Ok(index);
        }
        let (lane, device) = (device.0.clone().lane()?, device.clone());
        self.entries.push(Entry { lane, device, owners: vec![], queued: vec![], running: 0 });
        Ok(self.entries.len() - 1)
    }

    fn end(&mut self, lane: usize, span: &Span<Attributes>) -> End {
        let attributes = *span.attributes();
        let is_plain = attributes.backend().is_none();
        let pinned = if is_plain { self.pin(lane, span.address(), span.len()) } else { None };
        End { attributes, pinned }
    }

    /// The start of the range around these bytes, if the lane has pinned it or does now.
    fn pin(&mut self, lane: usize, address: usize, len: usize) -> Option<usize> {
        let at = self.ranges.partition_point(|range| range.address + range.len < address + len);
        let range = self.ranges.get_mut(at).filter(|range| range.address <= address)?;
        if range.pinned.len() <= lane {
            range.pinned.resize(lane + 1, None);
        }
        let is_pinned = *range.pinned[lane].get_or_insert_with(|| {
            // SAFETY: `add_range`'s caller keeps the range mapped until we unpin it or drop.
            let pinned = unsafe { self.entries[lane].lane.pin(range.address, range.len) };
            pinned.inspect_err(|fault| tracing::warn!("GPU copies will be slower: {fault}")).is_ok()
        });
        is_pinned.then_some(range.address)
    }
}

impl Drop for Lanes {
    /// One lane's jobs may rest on another's pin, so all end before any lane goes.
    fn drop(&mut self) {
        self.drop_lost_lanes();
        while self.entries.iter().any(|entry| entry.running > 0) {
            self.poll(&mut Vec::new());
            std::thread::yield_now();
        }
    }
}

/// The end of a copy with the higher claim has it run on its GPU.
fn claim(memory: &Attributes) -> Placement {
    memory.kind().placement()
}
