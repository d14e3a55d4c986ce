//! Opens and closes an endpoint, the objects around it, and memory regions.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::time::{Duration, Instant};

use ofi_sys::*;
use rankwire_core::{Fault, Sleep};
use slab::Slab;

use super::transfer::Operations;
use super::{Descriptor, Info, Offering, call};

/// Empties rxm's own queue of 4,096 receives, of which each read handles 32.
const READS_BEFORE_CLOSING: usize = 128;
/// Lets what is on the wire arrive first. rxm handles a request for a rendezvous that arrives during
/// the close on a connection that it has just freed.
const TIME_BEFORE_CLOSING: Duration = Duration::from_millis(20);

/// One enabled endpoint with its queue, address vector and regions.
pub(crate) struct Fabric {
    pub offering: Offering,
    /// Mixed into every tag, so that the fragments of another job match no receive of ours.
    pub tag_mask: u64,
    pub(super) library: Library,
    pub(super) endpoint: *mut fid_ep,
    pub(super) queue: *mut fid_cq,
    pub(super) operations: Operations,
    fabric: *mut fid_fabric,
    domain: *mut fid_domain,
    vector: *mut fid_av,
    regions: Slab<*mut fid_mr>,
    next_key: u64,
    is_enabled: bool,
    wait_descriptor: Option<c_int>,
    /// Some providers keep pointers into it.
    info: Info,
}

// SAFETY: under `FI_THREAD_DOMAIN` any thread may call, one at a time, which `&mut self` ensures.
unsafe impl Send for Fabric {}

/// Registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    index: usize,
    pub descriptor: Descriptor,
    pub key: u64,
}

/// Memory to be registered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegionRequest {
    pub address: usize,
    pub len: usize,
    pub writable: bool,
    /// Whether peers may write and read it.
    pub is_exposed: bool,
    pub interface: fi_hmem_iface,
    pub device: u32,
}

impl Fabric {
    /// Opens an endpoint for up to `peers` addresses and `operations` operations at a time.
    pub fn open(info: Info, peers: usize, operations: usize) -> Result<Self, Fault> {
        // Up to 2.6, rxm hangs or crashes if a connection closes in the middle of a segmented message.
        let is_fragile =
            info.offering.provider.ends_with("ofi_rxm") && info.library().version() <= (2, 6);
        let defaults = Vec::from_iter(is_fragile.then_some(("FI_OFI_RXM_SAR_LIMIT", "0")));
        // A shared receive queue outlives the connections, needs no credits, and does not grow with
        // the number of peers. Some NICs have none.
        if info.offering.is_rxm_over_verbs() {
            let copy = info.try_clone()?;
            let shared = [&defaults[..], &[("FI_OFI_RXM_USE_SRX", "1")]].concat();
            match Self::open_as(copy, peers, operations, &shared) {
                Ok(fabric) => return Ok(fabric),
                Err(fault) => {
                    tracing::info!("trying again without a shared receive queue: {fault}")
                }
            }
        }
        Self::open_as(info, peers, operations, &defaults)
    }

    fn open_as(
        info: Info,
        peers: usize,
        operations: usize,
        defaults: &[(&str, &str)],
    ) -> Result<Self, Fault> {
        let mut fabric = Self {
            offering: info.offering.clone(),
            tag_mask: 0,
            library: info.library(),
            endpoint: null_mut(),
            queue: null_mut(),
            operations: Operations::new(operations),
            fabric: null_mut(),
            domain: null_mut(),
            vector: null_mut(),
            regions: Slab::new(),
            next_key: 1,
            is_enabled: false,
            wait_descriptor: None,
            info,
        };
        with_defaults(defaults, || fabric.open_objects(peers, operations))?;
        fabric.is_enabled = true;
        Ok(fabric)
    }

    fn open_objects(&mut self, peers: usize, operations: usize) -> Result<(), Fault> {
        let info = self.info.raw();
        // SAFETY: each object is used only after the call that opens it has succeeded.
        unsafe {
            let mut fabric = null_mut();
            let code = (self.library.fabric)((*info).fabric_attr, &mut fabric, null_mut());
            self.fabric = self.check("open its fabric", code).map(|()| fabric)?;

            let mut domain = null_mut();
            let code = call!((*fabric).ops, domain(fabric, info, &mut domain, null_mut()));
            self.domain = self.check("open its domain", code).map(|()| domain)?;

            self.open_queue(operations)?;

            let type_ = (*(*info).domain_attr).av_type;
            let mut wanted = fi_av_attr { type_, count: peers, ..Default::default() };
            let mut vector = null_mut();
            let code = call!((*domain).ops, av_open(domain, &mut wanted, &mut vector, null_mut()));
            self.vector = self.check("open an address vector", code).map(|()| vector)?;

            let mut endpoint = null_mut();
            let code = call!((*domain).ops, endpoint(domain, info, &mut endpoint, null_mut()));
            self.endpoint = self.check("open an endpoint", code).map(|()| endpoint)?;

            let fid = endpoint.cast::<fid>();
            self.check("bind its addresses", call!((*fid).ops, bind(fid, vector.cast(), 0)))?;
            let code = call!((*fid).ops, bind(fid, self.queue.cast(), FI_TRANSMIT | FI_RECV));
            self.check("bind its completion queue", code)?;
            self.check("enable its endpoint", control(fid, FI_ENABLE, null_mut()))
        }
    }

    /// # Safety
    /// The domain is open.
    unsafe fn open_queue(&mut self, size: usize) -> Result<(), Fault> {
        let domain = self.domain;
        let open = |wait_obj| {
            let format = FI_CQ_FORMAT_TAGGED;
            let mut wanted = fi_cq_attr { size, format, wait_obj, ..Default::default() };
            let mut queue = null_mut();
            // SAFETY: the domain is open.
            let code = unsafe {
                call!((*domain).ops, cq_open(domain, &mut wanted, &mut queue, null_mut()))
            };
            if code == 0 { Ok(queue) } else { Err(code) }
        };
        // The descriptor of `net` stays readable for ever once a socket has been added to it.
        if self.offering.core() != "net"
            && let Ok(queue) = open(FI_WAIT_FD)
        {
            self.queue = queue;
            let mut descriptor: c_int = -1;
            // SAFETY: the queue is open, and its kind of wait object is one int.
            let code = unsafe { control(queue.cast(), FI_GETWAIT, (&raw mut descriptor).cast()) };
            self.wait_descriptor = (code == 0 && descriptor >= 0).then_some(descriptor);
        } else {
            self.queue =
                open(FI_WAIT_NONE).map_err(|code| self.fault("open a completion queue", code))?;
        }
        Ok(())
    }

    /// The endpoint's address, in the provider's format.
    pub fn name(&mut self) -> Result<Vec<u8>, Fault> {
        let mut name = vec![0_u8; 256];
        let (endpoint, mut len) = (self.endpoint, name.len());
        // SAFETY: the endpoint is open, and `len` is the room in `name`.
        let code = unsafe {
            call!((*endpoint).cm, getname(endpoint.cast(), name.as_mut_ptr().cast(), &mut len))
        };
        self.check("name its endpoint", code)?;
        name.truncate(len);
        Ok(name)
    }

    /// Makes a peer's name known; `None` if the provider does not accept it.
    pub fn insert(&mut self, name: &[u8]) -> Option<fi_addr_t> {
        // The provider is not told the length, so a name that is cut short must end in zeroes.
        let mut padded = name.to_vec();
        padded.resize(name.len() + 256, 0);
        let (vector, mut address) = (self.vector, FI_ADDR_NOTAVAIL);
        // SAFETY: the vector is open, and `padded` is longer than any name.
        let inserted = unsafe {
            let name = padded.as_ptr().cast();
            call!((*vector).ops, insert(vector, name, 1, &mut address, 0, null_mut()))
        };
        (inserted == 1 && address != FI_ADDR_NOTAVAIL).then_some(address)
    }

    /// Whether host memory must be registered before it is sent or received.
    pub fn registers_host_memory(&self) -> bool {
        self.offering.mr_mode & FI_MR_LOCAL != 0
    }

    /// Whether peers' puts and gets go on well here with no caller polling. A TCP provider moves them
    /// in polls that report nothing, so only a descriptor can say that those are needed.
    pub fn serves_rma(&self) -> bool {
        self.offering.rma && (self.wait_descriptor.is_some() || !self.offering.is_tcp())
    }

    /// Registers memory, or gives the provider's positive error code.
    pub fn register(&mut self, request: RegionRequest) -> Result<Region, c_int> {
        let range =
            iovec { iov_base: with_exposed_provenance_mut(request.address), iov_len: request.len };
        let local = FI_SEND | if request.writable { FI_RECV } else { 0 };
        let as_origin = FI_WRITE | if request.writable { FI_READ } else { 0 };
        let as_target = if request.is_exposed { FI_REMOTE_READ | FI_REMOTE_WRITE } else { 0 };
        // Over TCP, the key is all that keeps a stranger out of a window.
        let secret = request.is_exposed.then(|| RandomState::new().hash_one(self.next_key) >> 1);
        let mut wanted = fi_mr_attr {
            mr_iov: &range,
            iov_count: 1,
            access: local | if self.offering.rma { as_origin | as_target } else { 0 },
            requested_key: secret.unwrap_or(self.next_key),
            iface: request.interface,
            ..Default::default()
        };
        // Every backend's member is the same int.
        wanted.device.cuda = request.device.cast_signed();
        self.next_key += 1;
        let (domain, mut region) = (self.domain, null_mut::<fid_mr>());
        // SAFETY: the domain and the endpoint are open, and the region is used only once it is.
        unsafe {
            let mut code = call!((*domain).mr, regattr(domain.cast(), &wanted, 0, &mut region));
            if code == 0 && self.offering.mr_mode & FI_MR_ENDPOINT != 0 {
                let fid = region.cast::<fid>();
                code = call!((*fid).ops, bind(fid, self.endpoint.cast(), 0));
                if code == 0 {
                    code = control(fid, FI_ENABLE, null_mut());
                }
                if code != 0 {
                    close(fid);
                }
            }
            if code != 0 {
                return Err(code.saturating_abs());
            }
            let descriptor = Descriptor((*region).mem_desc.expose_provenance());
            Ok(Region { index: self.regions.insert(region), descriptor, key: (*region).key })
        }
    }

    /// # Safety
    /// No operation that was given the region's descriptor is pending, and none follows.
    pub unsafe fn deregister(&mut self, region: Region) {
        // SAFETY: the slab holds open regions. One that will not close now is left for `drop`.
        if unsafe { close(self.regions[region.index].cast()) } {
            self.regions.remove(region.index);
        }
    }

    /// Readies the queue's descriptor for a wait.
    pub fn try_wait(&mut self) -> Sleep {
        let Some(descriptor) = self.wait_descriptor else { return Sleep::Timed };
        let (fabric, mut queue) = (self.fabric, self.queue.cast::<fid>());
        // SAFETY: both objects are open.
        match -unsafe { call!((*fabric).ops, trywait(fabric, &mut queue, 1)) } {
            0 => Sleep::Descriptor(descriptor),
            FI_EAGAIN => Sleep::NotNow,
            _ => Sleep::Timed,
        }
    }

    pub fn error_text(&self, code: c_int) -> String {
        self.library.error_text(code)
    }

    /// The fault for a call that failed to do `what`.
    #[cold]
    pub fn fault(&self, what: &str, code: c_int) -> Fault {
        let Offering { provider, domain, .. } = &self.offering;
        Fault::Transport(format!(
            "libfabric provider {provider} on {domain} cannot {what}: {}; FI_LOG_LEVEL=warn shows \
             more, and FI_PROVIDER picks another provider",
            self.error_text(code)
        ))
    }

    fn check(&self, what: &str, code: c_int) -> Result<(), Fault> {
        if code == 0 { Ok(()) } else { Err(self.fault(what, code)) }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if self.is_enabled && self.offering.is_rxm_over_verbs() {
            let end = Instant::now() + TIME_BEFORE_CLOSING;
            let reads =
                (0..).take_while(|&done| done < READS_BEFORE_CLOSING || Instant::now() < end);
            reads.for_each(|_| drop(self.read(&mut Vec::new())));
        }
        // SAFETY: each object is null or open, and is closed after those that depend on it.
        unsafe {
            // Closing the endpoint ends its operations. Some providers want its regions to go first.
            let closed = close(self.endpoint.cast());
            for region in self.regions.drain() {
                close(region.cast());
            }
            if !closed && !close(self.endpoint.cast()) {
                eprintln!(
                    "rankwire: libfabric provider {} cannot close its endpoint and may still write \
                     to buffers that are about to be freed; aborting",
                    self.offering.provider
                );
                std::process::abort();
            }
            close(self.vector.cast());
            close(self.queue.cast());
            close(self.domain.cast());
            close(self.fabric.cast());
        }
    }
}

/// Returns whether the object is gone.
///
/// # Safety
/// `object` is null or open.
unsafe fn close(object: *mut fid) -> bool {
    // SAFETY: as the caller promises.
    object.is_null() || unsafe { call!((*object).ops, close(object)) } == 0
}

/// # Safety
/// `object` is open, and `argument` is what `command` takes.
unsafe fn control(object: *mut fid, command: u32, argument: *mut std::ffi::c_void) -> c_int {
    // SAFETY: as the caller promises.
    unsafe { call!((*object).ops, control(object, command.cast_signed(), argument)) }
}
