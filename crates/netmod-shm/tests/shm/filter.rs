//! Makes the kernel refuse system calls.

/// Answers this thread's two system calls with `action`, as a container's filter does.
pub fn install(calls: [libc::c_long; 2], action: u32) {
    let statement = |code: u32, k, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let equals = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let mut filter = [
        statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        statement(equals, calls[0] as u32, 2),
        statement(equals, calls[1] as u32, 1),
        statement(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        statement(libc::BPF_RET, action, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is valid and outlives the call.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0, "the filter is installed");
}

pub const DENY: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
