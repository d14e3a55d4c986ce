//! Registers callers' memory with the provider, and remembers what it refuses.

use std::ffi::c_int;
use std::ops::Range;

use gpu_attr::{Attributes, Backend, MemoryKind};
use ofi_sys::{
    FI_ENOMEM, FI_ENOSPC, FI_ENOSYS, FI_HMEM_CUDA, FI_HMEM_SYSTEM, FI_MR_VIRT_ADDR, fi_hmem_iface,
};
use rankwire_core::{Exposure, Fault, Fragment, Reason, Registration, Remote, Span};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Config;
use crate::cache::{Cache, Key};
use crate::cuda::{Context, Cuda, Entered, LiveContexts};
use crate::fabric::{Descriptor, Fabric, Region, RegionRequest};

const NO_HMEM: Reason = Reason("the provider is not taking GPU memory");
const KIND_REFUSED: Reason = Reason("the provider cannot register this kind of memory");
const REFUSED: Reason = Reason("the provider refused to register the buffer");

/// For host memory, where the provider needs no registration.
const UNREGISTERED: Registration = Registration(0);

/// The most refused allocations that are remembered; then the memory starts afresh.
const MAX_REFUSALS: usize = 4096;

/// A GPU maps its memory for a NIC in pages of this size, so less takes no less room.
const GPU_PAGE: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Registered {
    region: Region,
    context: Option<Context>,
}

/// The registrations of one transport.
pub(crate) struct Registry {
    hmem: bool,
    cache: Cache<Registered>,
    /// The length from which ranges of an allocation are not tried again.
    refused_from: FxHashMap<Key, usize>,
    /// The refusals that have been logged, with `None` for all memory without an id.
    logged: FxHashSet<Option<Key>>,
    refused_kinds: Vec<MemoryKind>,
    cuda: Cuda,
    /// The windows' memory, by the names that they were given.
    exposed: FxHashMap<u64, Registered>,
    exposures: u64,
    /// Those of the CUDA registrations that have not been released.
    contexts: LiveContexts,
}

impl Registry {
    pub fn new(config: &Config, hmem: bool) -> Self {
        Self {
            hmem,
            cache: Cache::new(config.cache_bytes, config.cache_entries),
            refused_from: FxHashMap::default(),
            logged: FxHashSet::default(),
            refused_kinds: Vec::new(),
            cuda: Cuda::default(),
            exposed: FxHashMap::default(),
            exposures: 0,
            contexts: LiveContexts::default(),
        }
    }

    /// While CUDA buffers are in use, any call may make the provider copy them, with the thread's
    /// current context. Addresses are unified, so one buffer's context serves for all.
    #[inline]
    pub fn enter(&self) -> Option<Entered> {
        self.contexts.any()?.enter()
    }

    /// The descriptor of a fragment's registration, and its own context made current.
    pub fn enter_for(
        &self,
        fragment: &Fragment<Attributes>,
    ) -> Result<(Descriptor, Option<Entered>), Fault> {
        match handle(fragment.registration).and_then(|handle| self.cache.region(handle)) {
            Some(Registered { region, context }) => {
                Ok((region.descriptor, context.or(self.contexts.any()).and_then(Context::enter)))
            }
            // Without a descriptor, the provider would copy it with the CPU.
            None if fragment.span.is_device() && !fragment.span.is_empty() => {
                Err(Fault::Transport(
                    "device memory came to libfabric without a registration; report this".into(),
                ))
            }
            None => Ok((Descriptor::NONE, self.enter())),
        }
    }

    pub fn register(
        &mut self,
        fabric: &mut Fabric,
        span: Span<Attributes>,
        writable: bool,
    ) -> Result<Registration, Reason> {
        let (attributes, is_device) = (span.attributes(), span.is_device());
        if !is_device && !fabric.registers_host_memory() {
            return Ok(UNREGISTERED);
        }
        if is_device && !self.hmem {
            return Err(NO_HMEM);
        }
        let key = attributes.id().map(|id| Key { kind: attributes.kind(), id, is_device });
        let range = span.address()..span.address() + span.len();
        let handle = match key.and_then(|key| self.cache.acquire(key, &range)) {
            Some(handle) => handle,
            None if is_device && self.refused_kinds.contains(&attributes.kind()) => {
                return Err(KIND_REFUSED);
            }
            None if self.was_refused(key, span.len()) => return Err(REFUSED),
            None => self.register_anew(fabric, span, writable, key)?,
        };
        if let Some(context) = self.cache.region(handle).and_then(|it| it.context) {
            self.contexts.add_use(context);
        }
        Ok(Registration(handle as u64 + 1))
    }

    pub fn release(&mut self, fabric: &mut Fabric, registration: Registration) {
        let Some(handle) = handle(registration) else { return };
        if let Some(context) = self.cache.region(handle).and_then(|it| it.context) {
            self.contexts.end_use(context);
        }
        self.cache.release(handle);
        self.close_retired(fabric);
    }

    /// Tries the whole allocation, so that its other messages find it. A GPU with a small BAR
    /// refuses a large one, and then the span alone is registered and kept.
    fn register_anew(
        &mut self,
        fabric: &mut Fabric,
        span: Span<Attributes>,
        writable: bool,
        key: Option<Key>,
    ) -> Result<usize, Reason> {
        let (interface, context) = self.interface_for(fabric, &span, key)?;
        let _entered = context.and_then(Context::enter);
        let (own, whole) = (span.address()..span.address() + span.len(), whole_allocation(&span));
        let kept_as = key.filter(|_| whole.is_some() && self.cache.can_keep(span.len()));
        let attempt = |registry: &mut Self, fabric: &mut Fabric, range: Range<usize>| {
            // The provider must not find a dead registration when it looks the address up.
            registry.cache.forget(&range);
            registry.close_retired(fabric);
            let region = fabric.register(RegionRequest {
                address: range.start,
                len: range.len(),
                writable: writable || kept_as.is_some(),
                is_exposed: false,
                interface,
                device: span.attributes().device().filter(|_| span.is_device()).unwrap_or(0),
            })?;
            let handle = registry.cache.insert(Registered { region, context }, range, kept_as);
            registry.close_retired(fabric);
            Ok(handle)
        };
        if let Some(whole) = whole.filter(|it| kept_as.is_some() && *it != own)
            && self.cache.can_keep(whole.len())
            && !self.was_refused(key, whole.len())
        {
            match attempt(self, fabric, whole.clone()) {
                Ok(handle) => return Ok(handle),
                Err(_) => self.note_refusal(key, whole.len()),
            }
        }
        let mut outcome = attempt(self, fabric, own.clone());
        // Drivers report a full BAR by various codes.
        if matches!(outcome, Err(FI_ENOMEM | FI_ENOSPC))
            || (span.is_device() && outcome.is_err_and(|code| code != FI_ENOSYS))
        {
            self.cache.trim(0, 0);
            outcome = attempt(self, fabric, own);
        }
        outcome.map_err(|code| self.refuse_for_code(fabric, &span, key, code))
    }

    fn interface_for(
        &mut self,
        fabric: &Fabric,
        span: &Span<Attributes>,
        key: Option<Key>,
    ) -> Result<(fi_hmem_iface, Option<Context>), Reason> {
        match span.attributes().backend() {
            _ if !span.is_device() => Ok((FI_HMEM_SYSTEM, None)),
            Some(Backend::Cuda) => match self.cuda.prepare(span.attributes(), span.address()) {
                Ok(context) => Ok((FI_HMEM_CUDA, Some(context))),
                Err(cause) => Err(self.refuse(fabric, span, key, &cause)),
            },
            Some(backend) => Ok((backend.description().hmem_interface, None)),
            None => Err(KIND_REFUSED),
        }
    }

    /// Registers exactly a window's memory for peers, apart from the cache.
    pub fn expose(&mut self, fabric: &mut Fabric, span: Span<Attributes>) -> Option<Exposure> {
        (fabric.serves_rma() && (self.hmem || !span.is_device())).then_some(())?;
        let (interface, context) = self.interface_for(fabric, &span, None).ok()?;
        let (address, device) =
            (span.address(), span.attributes().device().filter(|_| span.is_device()).unwrap_or(0));
        let request = RegionRequest {
            address,
            len: span.len(),
            writable: true,
            is_exposed: true,
            interface,
            device,
        };
        let _entered = context.and_then(Context::enter);
        let region = fabric
            .register(request)
            .map_err(|code| self.refuse_for_code(fabric, &span, None, code))
            .ok()?;
        context.into_iter().for_each(|context| self.contexts.add_use(context));
        self.exposures += 1;
        self.exposed.insert(self.exposures, Registered { region, context });
        let address =
            if fabric.offering.mr_mode & FI_MR_VIRT_ADDR != 0 { address as u64 } else { 0 };
        Some(Exposure { remote: Remote { key: region.key, address }, name: self.exposures })
    }

    pub fn conceal(&mut self, fabric: &mut Fabric, exposure: Exposure) {
        let Some(Registered { region, context }) = self.exposed.remove(&exposure.name) else {
            return;
        };
        let _entered = context.and_then(Context::enter);
        // SAFETY: its descriptor was given to no operation.
        unsafe { fabric.deregister(region) };
        context.into_iter().for_each(|context| self.contexts.end_use(context));
    }

    fn close_retired(&mut self, fabric: &mut Fabric) {
        while let Some(Registered { region, .. }) = self.cache.pop_retired() {
            // Its own context may have been destroyed since, so only a live buffer's is entered.
            let _entered = self.enter();
            // SAFETY: every use has been released, which happens after its last fragment.
            unsafe { fabric.deregister(region) };
        }
    }

    fn was_refused(&self, key: Option<Key>, len: usize) -> bool {
        key.and_then(|key| self.refused_from.get(&key)).is_some_and(|&from| len >= from)
    }

    fn note_refusal(&mut self, key: Option<Key>, len: usize) {
        if self.refused_from.len() >= MAX_REFUSALS {
            self.refused_from.clear();
            self.logged.clear();
        }
        self.refused_from.extend(key.map(|key| (key, len)));
    }

    fn refuse_for_code(
        &mut self,
        fabric: &Fabric,
        span: &Span<Attributes>,
        key: Option<Key>,
        code: c_int,
    ) -> Reason {
        let cause = fabric.error_text(code);
        if code != FI_ENOSYS || !span.is_device() {
            return self.refuse(fabric, span, key, &cause);
        }
        let (provider, kind) = (&fabric.offering.provider, span.attributes().kind());
        tracing::info!(
            "libfabric provider {provider} cannot register {kind} memory ({cause}), so all such \
             buffers are staged"
        );
        self.refused_kinds.push(kind);
        KIND_REFUSED
    }

    fn refuse(
        &mut self,
        fabric: &Fabric,
        span: &Span<Attributes>,
        key: Option<Key>,
        cause: &str,
    ) -> Reason {
        self.note_refusal(key, if span.len() > GPU_PAGE { span.len() } else { 0 });
        if self.logged.insert(key) {
            tracing::info!(
                "libfabric provider {} refused to register {} bytes of {} memory at {:#x} \
                 ({cause}), so the buffer is staged",
                fabric.offering.provider,
                span.len(),
                span.attributes().kind(),
                span.address()
            );
        }
        REFUSED
    }
}

fn handle(registration: Registration) -> Option<usize> {
    (registration.0 as usize).checked_sub(1)
}

/// The allocation around a span, if all of it is known to be backed by memory.
fn whole_allocation(span: &Span<Attributes>) -> Option<Range<usize>> {
    let attributes = span.attributes();
    let whole = attributes.base()..attributes.base() + attributes.size();
    // The range of virtual memory is a reservation, whose mappings can change under one id.
    let is_backed = attributes.kind() != MemoryKind::CudaVirtual;
    (is_backed && whole.start <= span.address() && span.address() + span.len() <= whole.end)
        .then_some(whole)
}
