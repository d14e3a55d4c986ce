//! Asks libfabric which providers can carry this transport.

use std::ffi::{CStr, c_char};
use std::ptr::{NonNull, null, null_mut};

use ofi_sys::*;
use rankwire_core::{Fault, LANE_BITS};

/// Every operation has a context and a vector of its own, and none carries remote data.
const MODES: u64 = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;

const MR_MODES: i32 = FI_MR_LOCAL
    | FI_MR_RAW
    | FI_MR_VIRT_ADDR
    | FI_MR_ALLOCATED
    | FI_MR_PROV_KEY
    | FI_MR_RMA_EVENT
    | FI_MR_ENDPOINT
    | FI_MR_HMEM;

/// Those that windows do not follow. A provider that needs them is used without RMA.
const UNFOLLOWED_IN_RMA: i32 = FI_MR_RAW | FI_MR_RMA_EVENT;

/// What a provider says of the NIC behind a domain.
#[derive(Clone, Debug, Default)]
pub(crate) struct Nic {
    /// The kernel's name for it, or else the domain's.
    pub name: String,
    pub pci: Option<String>,
    /// Such as `InfiniBand` or `Ethernet`.
    pub network: String,
    /// In bits per second; 0 if it is not known.
    pub speed: usize,
    pub is_down: bool,
}

/// What one provider offers on one domain.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offering {
    pub provider: String,
    pub fabric: String,
    /// For TCP, the network interface.
    pub domain: String,
    pub nic: Nic,
    pub address_format: u32,
    pub protocol: (u32, u32),
    pub hmem: bool,
    pub rma: bool,
    pub mr_mode: i32,
    /// Whether registered host memory spares it a copy, even if it does not demand that.
    pub uses_host_regions: bool,
    /// The low bits of a tag that are matched.
    pub tag_bits: u32,
    pub inject_size: usize,
    pub max_message: usize,
    pub send_depth: usize,
    pub receive_depth: usize,
}

impl Offering {
    /// The provider's name without the layers on top of it.
    pub fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    /// Whether endpoints are TCP sockets that listen on their names.
    pub fn is_tcp(&self) -> bool {
        matches!(self.core(), "tcp" | "net")
    }

    /// Whether it is rxm over verbs, which needs care when a connection closes.
    ///
    /// Up to libfabric 2.6, rxm frees a connection and only then handles its unread completions.
    /// A message among them, such as a credit, has it post a receive to the freed connection.
    pub fn is_rxm_over_verbs(&self) -> bool {
        self.provider == "verbs;ofi_rxm"
    }

    /// Whether users know its NIC by this name.
    pub fn is_on(&self, nic: &str) -> bool {
        self.domain == nic || self.nic.name == nic
    }

    /// Whether an endpoint of this can talk to one of `other`, given a path between their NICs.
    pub fn speaks_like(&self, other: &Self) -> bool {
        (&self.provider, self.address_format, self.protocol)
            == (&other.provider, other.address_format, other.protocol)
    }

    /// Whether both are one provider on one domain.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        self.speaks_like(other) && (&self.fabric, &self.domain) == (&other.fabric, &other.domain)
    }
}

/// An `fi_info` tree of the library's making.
struct Tree {
    library: Library,
    root: NonNull<fi_info>,
}

impl Tree {
    /// # Safety
    /// `original` is null or a live tree from `library`.
    unsafe fn copy(library: Library, original: *const fi_info) -> Result<Self, Fault> {
        // SAFETY: as the caller promises.
        let root = NonNull::new(unsafe { (library.dupinfo)(original) });
        let root = root.ok_or_else(|| Fault::Transport("libfabric is out of memory".into()))?;
        Ok(Self { library, root })
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        // SAFETY: the tree is ours, and all of it was allocated by the library.
        unsafe { (self.library.freeinfo)(self.root.as_ptr()) }
    }
}

/// An offering, with what is needed to open it.
pub(crate) struct Info {
    tree: Tree,
    pub offering: Offering,
}

impl Info {
    /// All that can carry this transport, in libfabric's order.
    pub fn list(library: Library, hmem: bool) -> Result<Vec<Self>, Fault> {
        Self::list_for(library, hints(library, hmem, false, MR_MODES)?)
    }

    /// The same provider on better terms, best first: with RMA, and without `FI_MR_LOCAL`.
    ///
    /// EFA demands that mode of any user who offers it, and then turns off its cache of host
    /// registrations, which we cannot keep. rxm must have it: otherwise it ignores our regions and
    /// registers GPU buffers as host memory. Its verbs provider has a cache either way.
    pub fn improvements(&self) -> impl Iterator<Item = Self> {
        let own = &self.offering;
        let may_spare = own.uses_host_regions && !own.provider.ends_with("ofi_rxm");
        let terms = [(true, true), (true, false), (false, true)];
        terms.into_iter().filter(move |&(_, spares)| may_spare || !spares).filter_map(
            move |(rma, spares)| {
                let mr_modes = if spares { MR_MODES & !FI_MR_LOCAL } else { MR_MODES };
                let hints = hints(self.library(), own.hmem, rma, mr_modes).ok()?;
                let mut twin =
                    Self::list_for(self.library(), hints).ok()?.into_iter().find(|it| {
                        it.offering.is_twin_of(own)
                            && (it.offering.hmem, it.offering.rma || !rma) == (own.hmem, true)
                    })?;
                twin.offering.uses_host_regions |= own.uses_host_regions;
                Some(twin)
            },
        )
    }

    fn list_for(library: Library, hints: Tree) -> Result<Vec<Self>, Fault> {
        let mut found = null_mut();
        // SAFETY: the hints are a whole tree, and node and service may be null.
        let code = keeping_signal_handlers(|| unsafe {
            (library.getinfo)(
                library.api_version(),
                null(),
                null(),
                0,
                hints.root.as_ptr(),
                &mut found,
            )
        });
        if code != 0 && code != -FI_ENODATA {
            return Err(Fault::Transport(format!(
                "libfabric cannot list its providers: {}; FI_LOG_LEVEL=warn shows why",
                library.error_text(code)
            )));
        }
        let Some(root) = NonNull::new(found).filter(|_| code == 0) else { return Ok(Vec::new()) };
        let all = Tree { library, root };
        let mut list = Vec::new();
        let mut entry = all.root.as_ptr();
        while !entry.is_null() {
            // SAFETY: `entry` is in the list that `all` keeps alive.
            unsafe {
                if let Some(offering) = offering(&*entry) {
                    list.push(Self { tree: Tree::copy(library, entry)?, offering });
                }
                entry = (*entry).next;
            }
        }
        Ok(list)
    }

    pub(super) fn try_clone(&self) -> Result<Self, Fault> {
        // SAFETY: the tree is alive, and of this library's making.
        let tree = unsafe { Tree::copy(self.library(), self.raw()) }?;
        Ok(Self { tree, offering: self.offering.clone() })
    }

    pub(super) fn library(&self) -> Library {
        self.tree.library
    }

    pub(super) fn raw(&self) -> *mut fi_info {
        self.tree.root.as_ptr()
    }
}

fn hints(library: Library, hmem: bool, rma: bool, mr_modes: i32) -> Result<Tree, Fault> {
    // SAFETY: null asks for an empty tree, in which every attribute struct is present.
    unsafe {
        let tree = Tree::copy(library, null())?;
        let hints = &mut *tree.root.as_ptr();
        hints.caps = FI_MSG | FI_TAGGED | (u64::from(hmem) * FI_HMEM) | (u64::from(rma) * FI_RMA);
        hints.mode = MODES;
        (*hints.ep_attr).type_ = FI_EP_RDM;
        (*hints.tx_attr).msg_order = FI_ORDER_SAS;
        (*hints.rx_attr).msg_order = FI_ORDER_SAS;
        let domain = &mut *hints.domain_attr;
        domain.threading = FI_THREAD_DOMAIN;
        domain.data_progress = FI_PROGRESS_MANUAL;
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.mr_mode = if rma { mr_modes & !UNFOLLOWED_IN_RMA } else { mr_modes };
        Ok(tree)
    }
}

/// `None` if the entry falls short in a way that hints cannot express.
///
/// # Safety
/// `info` came from `fi_getinfo`.
unsafe fn offering(info: &fi_info) -> Option<Offering> {
    // SAFETY: each pointer of such a tree is null or valid, and its strings are terminated.
    unsafe {
        let (fabric, domain) = (info.fabric_attr.as_ref()?, info.domain_attr.as_ref()?);
        let (endpoint, send) = (info.ep_attr.as_ref()?, info.tx_attr.as_ref()?);
        let tag_bits = endpoint.mem_tag_format.checked_ilog2().map_or(LANE_BITS, |top| top + 1);
        let tags_fit = tag_bits >= LANE_BITS;
        (tags_fit && endpoint.max_msg_size >= crate::message::CAPACITY).then_some(Offering {
            provider: text(fabric.prov_name),
            fabric: text(fabric.name),
            domain: text(domain.name),
            nic: nic(info.nic.as_ref(), text(domain.name)),
            address_format: info.addr_format,
            protocol: (endpoint.protocol, endpoint.protocol_version),
            hmem: info.caps & FI_HMEM != 0,
            // A short key could be guessed by any stranger who reaches the port.
            rma: info.caps & FI_RMA != 0
                && domain.mr_key_size <= 8
                && (domain.mr_key_size == 8 || domain.mr_mode & FI_MR_PROV_KEY != 0),
            mr_mode: domain.mr_mode,
            uses_host_regions: domain.mr_mode & FI_MR_LOCAL != 0,
            tag_bits,
            inject_size: send.inject_size,
            max_message: endpoint.max_msg_size,
            send_depth: send.size,
            receive_depth: info.rx_attr.as_ref()?.size,
        })
    }
}

/// # Safety
/// `nic` came from `fi_getinfo`.
unsafe fn nic(nic: Option<&fid_nic>, domain: String) -> Nic {
    let Some(nic) = nic else { return Nic { name: domain, ..Nic::default() } };
    // SAFETY: each pointer of such a tree is null or valid, and the bus's type names its member.
    unsafe {
        let name = nic.device_attr.as_ref().map(|device| text(device.name));
        let pci = nic.bus_attr.as_ref().filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| {
            let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr.pci;
            format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
        });
        let link = nic.link_attr.as_ref().copied().unwrap_or_default();
        Nic {
            name: name.filter(|name| !name.is_empty()).unwrap_or(domain),
            pci,
            network: text(link.network_type),
            speed: link.speed,
            is_down: link.state == FI_LINK_DOWN,
        }
    }
}

/// # Safety
/// `start` is null or a terminated string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: as the caller promises.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into()
}
