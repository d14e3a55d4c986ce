//! Has a rank that crashes say where.

use std::ffi::{CStr, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;

/// Prints the thread's name and its stack on a memory fault, which then ends the process as usual.
///
/// Frames read `MODULE(+OFFSET)`, for `addr2line -Cfie` on the program before it was stripped.
pub(crate) fn report_faults() {
    // SAFETY: the action is zeroed but for a handler of the type that its flags ask for.
    unsafe {
        // The first call loads the unwinder, which a handler could not.
        libc::backtrace([null_mut()].as_mut_ptr(), 1);
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = (report as *const ()).expose_provenance();
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
        for signal in [libc::SIGSEGV, libc::SIGBUS] {
            libc::sigaction(signal, &action, null_mut());
        }
    }
}

extern "C" fn report(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let (mut name, mut frames) = ([0_u8; 17], [null_mut(); 64]);
    let mut line = std::io::Cursor::new([0_u8; 128]);
    // SAFETY: the kernel has filled `info`, and each output has room. Nothing allocates or locks.
    unsafe {
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        let (name, address) = (CStr::from_ptr(name.as_ptr().cast()), (*info).si_addr());
        let _ = writeln!(line, "signal {signal} at address {address:p} in thread {name:?}");
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
        let count = libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int);
        libc::backtrace_symbols_fd(frames.as_ptr(), count, libc::STDERR_FILENO);
        libc::raise(signal);
    }
}
