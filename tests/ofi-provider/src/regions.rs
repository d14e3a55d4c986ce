//! A domain's memory regions, and the rules for making and using them.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ops::Range;

use ofi_sys::{
    FI_EFAULT, FI_ENOMEM, FI_ENOSYS, FI_HMEM_SYSTEM, FI_HMEM_ZE, FI_SEND, fi_hmem_iface,
};

use crate::counters::Report;
use crate::gpu::{self, Allocation};
use crate::memory::{Kind, Lent, is_mapped};
use crate::settings::Settings;
use crate::{require, violation};

/// Names a region. It is no pointer, so a descriptor that outlives its region is recognised.
pub type Descriptor = usize;

/// What the user asks to register.
pub struct Request {
    pub address: usize,
    pub len: usize,
    pub access: u64,
    pub interface: fi_hmem_iface,
    pub device: c_int,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Registered,
    Bound,
    Enabled,
}

struct Region {
    range: Range<usize>,
    access: u64,
    allocation: Option<Allocation>,
    stage: Stage,
}

/// A buffer that has passed [`Regions::admit`]. An empty one has no region, nor has host
/// memory that needs none.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub memory: Lent,
    pub region: Option<Descriptor>,
}

pub struct Regions {
    settings: Settings,
    live: HashMap<Descriptor, Region>,
    next: Descriptor,
    report: Report,
}

impl Regions {
    pub fn new(settings: &Settings, nic: &str) -> Self {
        Self {
            settings: settings.clone(),
            live: HashMap::new(),
            // Each domain counts from elsewhere, so that another's descriptor is recognised.
            next: (crate::sockets::unique_name() as usize >> 1) | 1,
            report: Report::new(settings.report.as_deref(), nic),
        }
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    /// The error is libfabric's code for a refusal, which breaks no rule.
    pub fn register(&mut self, request: &Request) -> Result<Descriptor, c_int> {
        let allocation = gpu::find(request.address);
        self.check_request(request, allocation.as_ref());
        if let Some(code) = self.refusal(request, allocation.as_ref()) {
            self.report.update(|counters| counters.refusals += 1);
            return Err(code);
        }
        self.report.update(|counters| {
            counters.registrations += 1;
            counters.live_registrations += 1;
            counters.device_registrations += u64::from(allocation.is_some());
            counters.live_device_registrations += u64::from(allocation.is_some());
            counters.peak_device_registrations =
                counters.peak_device_registrations.max(counters.live_device_registrations);
        });
        let range = request.address..request.address + request.len;
        let region = Region { range, access: request.access, allocation, stage: Stage::Registered };
        self.next += 1;
        self.live.insert(self.next, region);
        Ok(self.next)
    }

    fn check_request(&self, request: &Request, allocation: Option<&Allocation>) {
        let &Request { address, len, interface, device, .. } = request;
        require!(len > 0, "an empty range was registered");
        let Some(allocation) = allocation else {
            require!(
                ![FI_HMEM_ZE, ofi_sys::FI_HMEM_ROCR].contains(&interface) || !self.settings.hmem,
                "wrong interface: {interface} for {address:#x}, which that driver does not know"
            );
            require!(
                interface != FI_HMEM_SYSTEM || is_mapped(address, len),
                "{len} bytes at {address:#x} were registered but are not all mapped"
            );
            return;
        };
        let kind = allocation.kind.name();
        require!(self.settings.hmem, "{kind} memory was registered without FI_HMEM");
        require!(
            interface == allocation.interface,
            "wrong interface: {interface} for {kind} memory"
        );
        require!(
            allocation.ordinal.is_none_or(|ordinal| ordinal == device),
            "wrong device: {device} for {kind} memory of device {:?}",
            allocation.ordinal
        );
        require!(
            len <= allocation.end - address,
            "a region of {len} bytes at {address:#x} runs past the end of its {kind} allocation"
        );
    }

    fn refusal(&self, request: &Request, allocation: Option<&Allocation>) -> Option<c_int> {
        let (settings, counters) = (&self.settings, &self.report.counters);
        let kind = allocation.map_or(Kind::Host, |allocation| allocation.kind);
        if kind == Kind::Host && request.interface != FI_HMEM_SYSTEM {
            Some(FI_ENOSYS)
        } else if settings.refused.contains(&kind)
            || (kind != Kind::Host
                && self.device_bytes() + request.len as u64 > settings.max_device_bytes)
        {
            Some(FI_EFAULT)
        } else {
            let device_full = counters.live_device_registrations >= settings.max_device_regions;
            let full = counters.live_registrations >= settings.max_regions;
            (full || (kind != Kind::Host && device_full)).then_some(FI_ENOMEM)
        }
    }

    fn device_bytes(&self) -> u64 {
        let on_device = self.live.values().filter(|region| region.allocation.is_some());
        on_device.map(|region| region.range.len() as u64).sum()
    }

    pub fn advance(&mut self, descriptor: Descriptor, from: Stage, to: Stage) {
        let region = self.live.get_mut(&descriptor).expect("an open region is live");
        require!(region.stage == from, "a region that is {:?} cannot become {to:?}", region.stage);
        region.stage = to;
    }

    pub fn close(&mut self, descriptor: Descriptor) {
        let region = self.live.remove(&descriptor).expect("an open region is live");
        self.report.update(|counters| {
            counters.live_registrations -= 1;
            counters.live_device_registrations -= u64::from(region.allocation.is_some());
        });
    }

    /// Checks a buffer being posted. `direction` is `FI_SEND` or `FI_RECV`.
    pub fn admit(&self, memory: Lent, descriptor: Descriptor, direction: u64) -> Buffer {
        let (address, len) = (memory.address(), memory.len());
        let is_exempt = descriptor == 0 && !self.settings.mr_local;
        if len == 0 || (is_exempt && gpu::find(address).is_none()) {
            return Buffer { memory, region: None };
        }
        let what = if direction == FI_SEND { "send" } else { "receive" };
        let Some(region) = self.live.get(&descriptor) else {
            let kind = gpu::find(address).map_or(Kind::Host, |found| found.kind).name();
            let cause = if descriptor == 0 { "null" } else { "of no open region in this domain" };
            violation(format!("{what} with unregistered {kind} memory: the descriptor is {cause}"));
        };
        require!(region.stage == Stage::Enabled, "{what} with a region not bound and enabled");
        require!(region.access & direction != 0, "{what} with a region that lacks that access");
        require!(
            region.range.contains(&address) && len <= region.range.end - address,
            "{what} of {len} bytes at {address:#x} outside its region {:#x?}",
            region.range
        );
        let buffer = Buffer { memory, region: Some(descriptor) };
        self.allocation_of(buffer.region, memory);
        buffer
    }

    /// Appends part of a buffer to `into`.
    pub fn read(&mut self, buffer: Buffer, offset: usize, len: usize, into: &mut Vec<u8>) {
        let part = buffer.memory.part(offset, len);
        let allocation = self.allocation_of(buffer.region, part);
        part.read(allocation.as_ref(), into);
        if allocation.is_some() {
            self.report.update(|counters| counters.device_bytes_sent += len as u64);
        }
    }

    pub fn write(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) {
        let part = buffer.memory.part(offset, bytes.len());
        let allocation = self.allocation_of(buffer.region, part);
        part.write(allocation.as_ref(), bytes);
        self.report.update(|counters| {
            counters.bytes_received += bytes.len() as u64;
            counters.device_bytes_received += allocation.map_or(0, |_| bytes.len() as u64);
        });
    }

    /// Checks that `part` is still the memory that was registered.
    fn allocation_of(&self, region: Option<Descriptor>, part: Lent) -> Option<Allocation> {
        let registered = self.live[&region?].allocation;
        let address = part.address();
        require!(
            gpu::find(address) == registered
                && (registered.is_some() || is_mapped(address, part.len())),
            "stale registration: the memory at {address:#x} was freed after it was registered"
        );
        registered
    }
}
