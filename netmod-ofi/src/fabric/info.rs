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

/// What one provider offers on one domain.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offering {
    pub provider: String,
    pub fabric: String,
    /// For TCP, the network interface.
    pub domain: String,
    pub address_format: u32,
    pub protocol: (u32, u32),
    pub hmem: bool,
    pub rma: bool,
    pub mr_mode: i32,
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
        Self::list_for(library, hints(library, hmem, false)?)
    }

    /// The same provider with RMA, if it has that and is otherwise no different.
    pub fn with_rma(&self) -> Option<Self> {
        let (library, own) = (self.library(), &self.offering);
        let terms = |it: &Offering| {
            (it.provider.clone(), it.domain.clone(), it.address_format, it.protocol, it.hmem)
        };
        let all = Self::list_for(library, hints(library, own.hmem, true).ok()?).ok()?;
        all.into_iter().find(|it| {
            it.offering.rma && terms(&it.offering) == terms(own) && it.offering.fabric == own.fabric
        })
    }

    fn list_for(library: Library, hints: Tree) -> Result<Vec<Self>, Fault> {
        let mut found = null_mut();
        // SAFETY: the hints are a whole tree, and node and service may be null.
        let code = keeping_signal_handlers(|| unsafe {
            (library.getinfo)(API_VERSION, null(), null(), 0, hints.root.as_ptr(), &mut found)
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

    pub(super) fn library(&self) -> Library {
        self.tree.library
    }

    pub(super) fn raw(&self) -> *mut fi_info {
        self.tree.root.as_ptr()
    }
}

fn hints(library: Library, hmem: bool, rma: bool) -> Result<Tree, Fault> {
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
        domain.mr_mode = if rma { MR_MODES & !UNFOLLOWED_IN_RMA } else { MR_MODES };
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
        let text = |start: *const c_char| {
            start
                .as_ref()
                .map_or_else(String::new, |_| CStr::from_ptr(start).to_string_lossy().into())
        };
        let (fabric, domain) = (info.fabric_attr.as_ref()?, info.domain_attr.as_ref()?);
        let (endpoint, send) = (info.ep_attr.as_ref()?, info.tx_attr.as_ref()?);
        let tag_bits = endpoint.mem_tag_format.checked_ilog2().map_or(LANE_BITS, |top| top + 1);
        let tags_fit = tag_bits >= LANE_BITS;
        (tags_fit && endpoint.max_msg_size >= crate::message::CAPACITY).then_some(Offering {
            provider: text(fabric.prov_name),
            fabric: text(fabric.name),
            domain: text(domain.name),
            address_format: info.addr_format,
            protocol: (endpoint.protocol, endpoint.protocol_version),
            hmem: info.caps & FI_HMEM != 0,
            // A short key could be guessed by any stranger who reaches the port.
            rma: info.caps & FI_RMA != 0
                && domain.mr_key_size <= 8
                && (domain.mr_key_size == 8 || domain.mr_mode & FI_MR_PROV_KEY != 0),
            mr_mode: domain.mr_mode,
            tag_bits,
            inject_size: send.inject_size,
            max_message: endpoint.max_msg_size,
            send_depth: send.size,
            receive_depth: info.rx_attr.as_ref()?.size,
        })
    }
}
