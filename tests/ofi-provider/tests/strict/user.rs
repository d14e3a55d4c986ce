//! A small user of libfabric that keeps every rule, unless a test makes it break one.
//!
//! Memory is named by address. The tests leak what they lend, so it is valid for good.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};

use ofi_sys::*;

/// Calls an entry of one of libfabric's tables.
macro_rules! call {
    ($object:expr, $($table:ident).+, $entry:ident($($argument:expr),*)) => {{
        let object = $object;
        // SAFETY: the object is open, and the arguments are as the entry's man page says.
        unsafe { (*(*object).$($table).+).$entry.unwrap()($($argument),*) }
    }};
}

pub const MR_MODES: [c_int; 6] =
    [FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY, FI_MR_ENDPOINT, FI_MR_HMEM];
pub const AGAIN: isize = -FI_EAGAIN as isize;

pub fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

pub fn host(bytes: &[u8]) -> usize {
    bytes.to_vec().leak().as_mut_ptr().expose_provenance()
}

pub fn context() -> usize {
    Box::into_raw(Box::<fi_context2>::default()).expose_provenance()
}

pub fn peek(address: usize, len: usize) -> Vec<u8> {
    // SAFETY: the tests pass only leaked host memory.
    unsafe { std::slice::from_raw_parts(pointer(address).cast(), len) }.to_vec()
}

/// Asks for the provider, accepting only the given modes.
pub fn getinfo(caps: u64, mode: u64, mr_modes: &[c_int]) -> Option<(Library, *mut fi_info)> {
    let library = Library::load(None).unwrap();
    // SAFETY: `dupinfo` makes a whole tree, which is freed once.
    unsafe {
        let hints = (library.dupinfo)(null());
        (*hints).caps = caps | FI_MSG | FI_TAGGED | FI_MULTI_RECV;
        (*hints).mode = mode;
        (*(*hints).ep_attr).type_ = FI_EP_RDM;
        (*(*hints).tx_attr).msg_order = FI_ORDER_SAS;
        (*(*hints).domain_attr).mr_mode = mr_modes.iter().sum();
        let mut found = null_mut();
        let code = (library.getinfo)(API_VERSION, null(), null(), 0, hints, &mut found);
        (library.freeinfo)(hints);
        (code == 0).then_some((library, found))
    }
}

/// A buffer and what to pass as its descriptor.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub address: usize,
    pub len: usize,
    pub descriptor: *mut c_void,
    pub region: *mut fid_mr,
}

impl Buffer {
    pub fn unregistered(address: usize, len: usize) -> Self {
        Self { address, len, descriptor: null_mut(), region: null_mut() }
    }

    pub fn close(self) {
        close(self.region.cast());
    }
}

fn close(object: *mut fid) {
    assert_eq!(call!(object, ops, close(object)), 0);
}

fn enable(object: *mut fid) {
    assert_eq!(call!(object, ops, control(object, FI_ENABLE as c_int, null_mut())), 0);
}

/// An endpoint whose address 0 is the peer that it was given.
pub struct User {
    fabric: *mut fid_fabric,
    domain: *mut fid_domain,
    queue: *mut fid_cq,
    addresses: *mut fid_av,
    endpoint: *mut fid_ep,
}

impl User {
    pub fn open(caps: u64) -> Self {
        let (library, info) = getinfo(caps, FI_CONTEXT2, &MR_MODES).expect("no provider");
        let (mut fabric, mut domain, mut endpoint) = (null_mut(), null_mut(), null_mut());
        let (mut queue, mut addresses, none) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the info came from `getinfo`.
        assert_eq!(unsafe { (library.fabric)((*info).fabric_attr, &mut fabric, none) }, 0);
        assert_eq!(call!(fabric, ops, domain(fabric, info, &mut domain, none)), 0);
        let (format, wait_obj) = (FI_CQ_FORMAT_TAGGED, FI_WAIT_FD);
        let mut wanted = fi_cq_attr { format, wait_obj, ..Default::default() };
        assert_eq!(call!(domain, ops, cq_open(domain, &mut wanted, &mut queue, none)), 0);
        let mut wanted = fi_av_attr::default();
        assert_eq!(call!(domain, ops, av_open(domain, &mut wanted, &mut addresses, none)), 0);
        assert_eq!(call!(domain, ops, endpoint(domain, info, &mut endpoint, none)), 0);
        let fid = endpoint.cast::<fid>();
        assert_eq!(call!(fid, ops, bind(fid, addresses.cast(), 0)), 0);
        assert_eq!(call!(fid, ops, bind(fid, queue.cast(), FI_TRANSMIT | FI_RECV)), 0);
        enable(fid);
        // SAFETY: nothing uses the info any more.
        unsafe { (library.freeinfo)(info) };
        Self { fabric, domain, queue, addresses, endpoint }
    }

    /// An endpoint with HMEM that is its own peer.
    pub fn looped() -> Self {
        let user = Self::open(FI_HMEM);
        user.meet(user.name());
        user
    }

    pub fn name(&self) -> u64 {
        let (mut name, mut len) = (0_u64, 8);
        let out = (&raw mut name).cast();
        assert_eq!(call!(self.endpoint, cm, getname(self.endpoint.cast(), out, &mut len)), 0);
        name
    }

    pub fn meet(&self, name: u64) {
        let (vector, name) = (self.addresses, (&raw const name).cast());
        assert_eq!(call!(vector, ops, insert(vector, name, 1, null_mut(), 0, null_mut())), 1);
    }

    /// Registers without binding or enabling.
    pub fn register_only(&self, buffer: Buffer, attributes: fi_mr_attr) -> Result<Buffer, c_int> {
        let mr_iov = &iovec { iov_base: pointer(buffer.address), iov_len: buffer.len };
        let wanted = fi_mr_attr { mr_iov, iov_count: 1, ..attributes };
        let mut region = null_mut();
        match call!(self.domain, mr, regattr(self.domain.cast(), &wanted, 0, &mut region)) {
            // SAFETY: the region was just made.
            0 => Ok(Buffer { descriptor: unsafe { (*region).mem_desc }, region, ..buffer }),
            code => Err(-code),
        }
    }

    pub fn register_as(&self, buffer: Buffer, attributes: fi_mr_attr) -> Result<Buffer, c_int> {
        let buffer = self.register_only(buffer, attributes)?;
        let fid = buffer.region.cast::<fid>();
        assert_eq!(call!(fid, ops, bind(fid, self.endpoint.cast(), 0)), 0);
        enable(fid);
        Ok(buffer)
    }

    pub fn register(&self, address: usize, len: usize, iface: u32) -> Result<Buffer, c_int> {
        let attributes = fi_mr_attr { access: FI_SEND | FI_RECV, iface, ..Default::default() };
        self.register_as(Buffer::unregistered(address, len), attributes)
    }

    /// A registered copy of `bytes` in host memory.
    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        self.register(host(bytes), bytes.len(), FI_HMEM_SYSTEM).unwrap()
    }

    pub fn try_send(&self, from: Buffer, tag: u64, context: usize) -> isize {
        let (it, start, context) = (self.endpoint, pointer(from.address), pointer(context));
        call!(it, tagged, send(it, start, from.len, from.descriptor, 0, tag, context))
    }

    pub fn send(&self, from: Buffer, tag: u64) -> usize {
        let context = context();
        retry(|| self.try_send(from, tag, context));
        context
    }

    pub fn try_inject(&self, address: usize, len: usize, data: u64) -> isize {
        call!(self.endpoint, msg, injectdata(self.endpoint, pointer(address), len, data, 0))
    }

    pub fn inject(&self, address: usize, len: usize, data: u64) {
        retry(|| self.try_inject(address, len, data));
    }

    pub fn try_receive(&self, into: Buffer, tag: u64, context: usize) -> isize {
        let (it, start, context) = (self.endpoint, pointer(into.address), pointer(context));
        let any = FI_ADDR_UNSPEC;
        call!(it, tagged, recv(it, start, into.len, into.descriptor, any, tag, 0, context))
    }

    pub fn receive(&self, into: Buffer, tag: u64) -> usize {
        let context = context();
        assert_eq!(self.try_receive(into, tag, context), 0);
        context
    }

    pub fn receive_untagged(&self, mut into: Buffer, flags: u64) {
        let msg_iov = &iovec { iov_base: pointer(into.address), iov_len: into.len };
        let (desc, context) = (&raw mut into.descriptor, pointer(context()));
        let message =
            fi_msg { msg_iov, desc, iov_count: 1, addr: FI_ADDR_UNSPEC, context, data: 0 };
        assert_eq!(call!(self.endpoint, msg, recvmsg(self.endpoint, &message, flags)), 0);
    }

    pub fn cancel(&self, context: usize) {
        assert_eq!(call!(self.endpoint, ops, cancel(self.endpoint.cast(), pointer(context))), 0);
    }

    pub fn read(&self) -> Result<fi_cq_tagged_entry, c_int> {
        let mut entry = fi_cq_tagged_entry::default();
        match call!(self.queue, ops, read(self.queue, (&raw mut entry).cast(), 1)) {
            1 => Ok(entry),
            code => Err(-code as c_int),
        }
    }

    pub fn read_error(&self) -> fi_cq_err_entry {
        assert_eq!(self.read().err(), Some(FI_EAVAIL));
        let mut entry = fi_cq_err_entry::default();
        assert_eq!(call!(self.queue, ops, readerr(self.queue, &mut entry, 0)), 1);
        entry
    }

    /// Sleeps if the provider allows it. Returns false if nothing happened within the time.
    pub fn sleep(&self, milliseconds: c_int) -> bool {
        let (mut fid, mut fd) = (self.queue.cast::<fid>(), -1);
        assert_eq!(call!(fid, ops, control(fid, FI_GETWAIT as c_int, (&raw mut fd).cast())), 0);
        let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        call!(self.fabric, ops, trywait(self.fabric, &mut fid, 1)) != 0
            // SAFETY: there is one entry.
            || unsafe { libc::poll(&mut wanted, 1, milliseconds) } == 1
    }

    /// Waits on the descriptor, so that every test also checks for lost wake-ups.
    pub fn wait(&self, count: usize) -> Vec<fi_cq_tagged_entry> {
        let mut entries = Vec::new();
        while entries.len() < count {
            match self.read() {
                Ok(entry) => entries.push(entry),
                Err(FI_EAGAIN) => assert!(self.sleep(20_000), "no wake-up"),
                Err(code) => panic!("fi_cq_read gave {code}"),
            }
        }
        entries
    }

    pub fn close(self) {
        close(self.endpoint.cast());
        close(self.addresses.cast());
        close(self.queue.cast());
        close(self.domain.cast());
        close(self.fabric.cast());
    }
}

fn retry(mut post: impl FnMut() -> isize) {
    assert_eq!((0..100).map(|_| post()).find(|&code| code != AGAIN), Some(0));
}
