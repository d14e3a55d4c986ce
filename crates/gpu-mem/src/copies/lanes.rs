//! The lanes of a copier, made on first use, and the host ranges that they pin.

use gpu_attr::{Attributes, Backend, MemoryKind};
use rankwire_core::{Fault, Span, Token};
use slab::Slab;

use crate::Device;
use crate::backend::{End, Ended, Job, Lane};

/// Who is told when a job ends.
#[derive(Clone, Copy, Debug)]
pub(super) enum Client {
    Caller(Token),
    /// The relay, about its piece of this number.
    Relay(u64),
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
    clients: Slab<Client>,
    ended: Ended,
    /// The relay's pieces whose jobs have ended.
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
        Ok(())
    }

    /// Queues a copy that has a GPU end. False if its lane does not reach the other end.
    pub fn queue(
        &mut self,
        to: &Span<Attributes>,
        from: &Span<Attributes>,
        client: Client,
    ) -> Result<bool, Fault> {
        if !self.checked {
            self.drop_lost_lanes();
        }
        let on_target = claim(to.attributes()) >= claim(from.attributes());
        let index = self.lane_of(if on_target { to } else { from }.attributes())?;
        let (len, to, from) = (to.len(), self.end(index, to), self.end(index, from));
        let entry = &mut self.entries[index];
        if !entry.lane.reaches(&to) || !entry.lane.reaches(&from) {
            return Ok(false);
        }
        let token = Token(self.clients.insert(client) as u64);
        entry.queued.push(Job { to, from, len, token });
        self.checked = true;
        Ok(true)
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
            match self.clients.remove(key.0 as usize) {
                Client::Caller(token) => ended.push((token, result)),
                Client::Relay(piece) => self.relayed.push((piece, result)),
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
        let (address, attributes) = (span.address(), *span.attributes());
        let pinned = attributes.backend().is_none() && self.pin(lane, address, span.len());
        End { address, attributes, pinned }
    }

    /// Whether these bytes lie in a range that the lane has pinned, or does now.
    fn pin(&mut self, lane: usize, address: usize, len: usize) -> bool {
        let at = self.ranges.partition_point(|range| range.address + range.len < address + len);
        let Some(range) = self.ranges.get_mut(at).filter(|range| range.address <= address) else {
            return false;
        };
        if range.pinned.len() <= lane {
            range.pinned.resize(lane + 1, None);
        }
        *range.pinned[lane].get_or_insert_with(|| {
            // SAFETY: `add_range`'s caller keeps the range mapped until we unpin it or drop.
            let pinned = unsafe { self.entries[lane].lane.pin(range.address, range.len) };
            pinned.inspect_err(|fault| tracing::warn!("GPU copies will be slower: {fault}")).is_ok()
        })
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
fn claim(memory: &Attributes) -> u8 {
    match memory.kind() {
        MemoryKind::Host => 0,
        MemoryKind::CudaPinned => 1,
        MemoryKind::LevelZeroHost => 2,
        MemoryKind::CudaManaged | MemoryKind::LevelZeroShared => 3,
        _ => 4,
    }
}
