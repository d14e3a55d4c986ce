//! Answers `fi_getinfo`, for users whose hints accept every mode that we require.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;

use ofi_sys::*;

use crate::settings::{Condition, INJECT_SIZE, Nic, Settings};

const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_HMEM;
const SECONDARY: u64 = FI_SEND | FI_RECV | FI_MULTI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
const MR_MODE: c_int =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

/// What the hints leave open, once they are known to suit us.
struct Terms {
    caps: u64,
    mr_mode: c_int,
    threading: fi_threading,
    order: u64,
}

/// # Safety
/// Each of the hints' pointers is null or valid.
unsafe fn negotiate(hints: Option<&fi_info>, settings: &Settings) -> Option<Terms> {
    let offered = (PRIMARY | SECONDARY | FI_SOURCE) & if settings.hmem { !0 } else { !FI_HMEM };
    let asked = hints.map(|hints| hints.caps).filter(|&caps| caps != 0);
    let caps = asked.map_or(offered & !FI_HMEM, |caps| caps | SECONDARY);
    let mr_mode = MR_MODE | if caps & FI_HMEM != 0 { FI_MR_HMEM } else { 0 };
    let Some(hints) = hints else {
        return Some(Terms { caps, mr_mode, threading: FI_THREAD_SAFE, order: FI_ORDER_SAS });
    };
    // SAFETY: passed on from the caller.
    let (endpoint, domain, tx, rx) = unsafe {
        let (tx, rx) = (hints.tx_attr.as_ref(), hints.rx_attr.as_ref());
        (hints.ep_attr.as_ref(), hints.domain_attr.as_ref(), tx, rx)
    };
    let is_local_spared =
        settings.is_like_efa && domain.is_some_and(|domain| domain.mr_mode & FI_MR_LOCAL == 0);
    let mr_mode = if is_local_spared { mr_mode & !FI_MR_LOCAL } else { mr_mode };
    let order = tx.map_or(0, |tx| tx.msg_order) | rx.map_or(0, |rx| rx.msg_order);
    let suits = caps & !offered == 0
        && hints.mode & FI_CONTEXT2 != 0
        && hints.addr_format == FI_FORMAT_UNSPEC
        && order & !FI_ORDER_SAS == 0
        && endpoint.is_none_or(|endpoint| matches!(endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM))
        && domain.is_some_and(|domain| {
            domain.mr_mode & mr_mode == mr_mode && domain.data_progress != FI_PROGRESS_AUTO
        })
        && tx.is_none_or(|tx| {
            tx.comp_order == 0 && tx.iov_limit <= 1 && tx.inject_size <= INJECT_SIZE
        })
        && rx.is_none_or(|rx| rx.comp_order == 0 && rx.iov_limit <= 1);
    let threading = domain.map(|domain| domain.threading).filter(|&t| t != FI_THREAD_UNSPEC);
    suits.then(|| Terms { caps, mr_mode, threading: threading.unwrap_or(FI_THREAD_SAFE), order })
}

/// Moves `value` to memory that `fi_freeinfo` can free, with zeros for the fields that later
/// versions of libfabric append.
fn for_libfabric<T>(value: T) -> *mut T {
    // SAFETY: `calloc` aligns for any C struct, and the size asked for holds a `T`.
    unsafe {
        let memory = libc::calloc(1, size_of::<T>() + 512).cast::<T>();
        assert!(!memory.is_null(), "out of memory");
        memory.write(value);
        memory
    }
}

pub unsafe extern "C" fn getinfo(
    version: u32,
    _node: *const c_char,
    _service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    let mut settings = Settings::from_environment();
    settings.hmem &= !settings.is_like_efa || version >= (1 << 16 | 18);
    // SAFETY: the hints are null or a valid tree.
    let Some(terms) = (unsafe { negotiate(hints.as_ref(), &settings) }) else {
        return -FI_ENODATA;
    };
    let list = settings.nics.iter().rfold(null_mut(), |next, nic| {
        for_libfabric(fi_info { next, ..describe(&terms, &settings, nic) })
    });
    // SAFETY: `out` is writable.
    unsafe { out.write(list) };
    0
}

fn text_for_libfabric(text: &str) -> *mut c_char {
    let text = CString::new(text).expect("a variable holds no zero byte");
    // SAFETY: the text is terminated.
    unsafe { libc::strdup(text.as_ptr()) }
}

/// libfabric copies and frees a NIC's description through the description's own table.
static NIC_FID: fi_ops = fi_ops { control: Some(copy_nic), ..super::closed_by(free_nic) };

fn new_nic(link: fi_link_attr) -> *mut fid_nic {
    let fid = super::header(FI_CLASS_NIC, null_mut(), &NIC_FID);
    for_libfabric(fid_nic { fid, link_attr: for_libfabric(link), ..Default::default() })
}

unsafe extern "C" fn copy_nic(nic: *mut fid, command: c_int, out: *mut std::ffi::c_void) -> c_int {
    if command != FI_DUP as c_int {
        return -FI_ENOSYS;
    }
    // SAFETY: `new_nic` made it, and this command's argument is a place for the copy.
    unsafe { out.cast::<*mut fid_nic>().write(new_nic(*(*nic.cast::<fid_nic>()).link_attr)) };
    0
}

unsafe extern "C" fn free_nic(nic: *mut fid) -> c_int {
    // SAFETY: `new_nic` allocated both, and they are not used again.
    unsafe {
        libc::free((*nic.cast::<fid_nic>()).link_attr.cast());
        libc::free(nic.cast());
    }
    0
}

fn describe(terms: &Terms, settings: &Settings, nic: &Nic) -> fi_info {
    let &Terms { caps, mr_mode, threading, order } = terms;
    let mode = FI_CONTEXT2;
    fi_info {
        caps,
        mode,
        nic: new_nic(fi_link_attr {
            speed: if nic.condition == Condition::Slow { 25 } else { 200 } * 1_000_000_000,
            state: if nic.condition == Condition::Down { FI_LINK_DOWN } else { FI_LINK_UP },
            ..Default::default()
        }),
        tx_attr: for_libfabric(fi_tx_attr {
            caps: caps & (FI_MSG | FI_TAGGED | FI_HMEM | FI_SEND),
            mode,
            msg_order: order,
            inject_size: INJECT_SIZE,
            size: settings.send_queue,
            iov_limit: 1,
            ..Default::default()
        }),
        rx_attr: for_libfabric(fi_rx_attr {
            caps: caps & !(FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM),
            mode,
            msg_order: order,
            size: settings.receive_queue,
            iov_limit: 1,
            ..Default::default()
        }),
        ep_attr: for_libfabric(fi_ep_attr {
            type_: FI_EP_RDM,
            max_msg_size: super::transfers::MAX_MESSAGE,
            mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        }),
        domain_attr: for_libfabric(fi_domain_attr {
            name: text_for_libfabric(&nic.name),
            threading,
            control_progress: FI_PROGRESS_AUTO,
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            av_type: FI_AV_TABLE,
            mr_mode,
            mr_key_size: 8,
            cq_data_size: size_of::<super::transfers::RemoteData>(),
            cq_cnt: 1,
            ep_cnt: 1,
            mr_iov_limit: 1,
            caps: FI_LOCAL_COMM | FI_REMOTE_COMM,
            ..Default::default()
        }),
        fabric_attr: for_libfabric(fi_fabric_attr {
            name: text_for_libfabric(crate::NAME),
            ..Default::default()
        }),
        ..Default::default()
    }
}
