//! Starts further jobs, and gives a job its parents.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rankwire::Communicator;
use rankwire::topology::Program;

use super::ports::{text_of, with_other_job};
use super::{COMMS, Comm, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::handlers::Handler;
use crate::info;
use crate::registry::lock;

/// Its handle, until that is freed.
static PARENT: AtomicUsize = AtomicUsize::new(COMM_NULL);

pub(super) fn adopt_parents(world: &Communicator) -> Result {
    let Some(parents) = world.take_parents() else { return Ok(()) };
    rankwire::binding::allow_spare_room(&parents);
    let parent = Comm::new(parents, Handler::FATAL);
    *lock(&parent.name) = b"MPI_COMM_PARENT".into();
    Ptr::lend(COMM_NULL, |new| {
        publish(Some(parent), new)?;
        new.get().map(|handle| PARENT.store(handle, Relaxed))
    })
}

pub(super) fn note_freed(handle: Handle) {
    let _ = PARENT.compare_exchange(handle, COMM_NULL, Relaxed, Relaxed);
}

pub fn comm_get_parent(parent: Ptr<Handle>) -> Result {
    parent.set(PARENT.load(Relaxed))
}

/// The `rankwire` program of this library's prefix, or else the one on the `PATH`.
fn launcher() -> PathBuf {
    // SAFETY: all zeros is an empty answer, and a file name that is filled in is a C string that
    // stays while the library is loaded.
    let library = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(launcher as *const libc::c_void, &mut found);
        (!found.dli_fname.is_null()).then(|| CStr::from_ptr(found.dli_fname))
    };
    let library =
        library.and_then(|it| Path::new(OsStr::from_bytes(it.to_bytes())).canonicalize().ok());
    let beside = library.map(|library| library.with_file_name("../bin/rankwire"));
    beside.filter(|program| program.is_file()).unwrap_or_else(|| "rankwire".into())
}

/// The strings before the first null, in an array that may itself be null.
fn words(array: Ptr<Ptr<u8>>) -> Result<Vec<OsString>> {
    let all = (0..).map_while(|index| array.at(index).get().ok().filter(|word| !word.is_null()));
    all.map(|word| word.text().map(OsString::from_vec)).collect()
}

fn program(command: Ptr<u8>, arguments: Ptr<Ptr<u8>>, ranks: i32, info: Handle) -> Result<Program> {
    ensure!(ranks >= 0, ERR_ARG, "the number of processes, {ranks}, is negative");
    let hint = |key| info::hint(info, key).map(|value| value.map(OsString::from_vec));
    let (name, directory) =
        (OsString::from_vec(command.text()?), hint("wdir")?.unwrap_or_default());
    // A path means the same to the new job as to this one, wherever that job works.
    let path = hint("path")?;
    let here = name.as_bytes().contains(&b'/').then(PathBuf::new);
    let folders = path.iter().flat_map(std::env::split_paths).chain(here);
    let found = folders.map(|folder| folder.join(&name)).find(|file| file.is_file());
    let found = found.and_then(|file| std::path::absolute(file).ok());
    let variable = |line: &[u8]| {
        let equals = line.iter().position(|&byte| byte == b'=').filter(|&place| place > 0);
        let parts = equals.map(|at| (&line[..at], &line[at + 1..])).ok_or_else(|| {
            fail!(ERR_INFO_VALUE, "the hint `env` has {}, and not NAME=VALUE", line.escape_ascii())
        })?;
        Ok((OsStr::from_bytes(parts.0).into(), OsStr::from_bytes(parts.1).into()))
    };
    let variables = info::hint(info, "env")?.unwrap_or_default();
    let lines = variables.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
    Ok(Program {
        name: found.map_or(name, Into::into),
        arguments: words(arguments)?,
        ranks: ranks as usize,
        directory,
        hosts: hint("host")?.or(hint("hosts")?).map(|it| it.to_string_lossy().into_owned()),
        variables: lines.map(variable).collect::<Result<_>>()?,
    })
}

/// Only the root reads `programs`.
fn spawn(
    programs: impl FnOnce() -> Result<Vec<Program>>,
    call: (i32, Handle),
    new: Ptr<Handle>,
    codes: Ptr<i32>,
) -> Result {
    let mut asked = 0;
    let outcome = with_other_job(call, ERR_SPAWN, new, |ranks, root| {
        ranks.spawn(root, &launcher(), || {
            let mut programs = programs().map_err(text_of)?;
            programs.retain(|program| program.ranks > 0);
            asked = programs.iter().map(|program| program.ranks).sum();
            Ok(programs)
        })
    });
    let (code, count) = match &outcome {
        Ok(()) => (SUCCESS, COMMS.held(new.get()?)?.ranks.remote_size()),
        Err(_) => (ERR_SPAWN, asked),
    };
    if !codes.is_null() {
        codes.fill(std::iter::repeat_n(code, count))?;
    }
    outcome
}

pub fn comm_spawn(
    command: Ptr<u8>,
    arguments: Ptr<u8>,
    ranks: i32,
    info: Handle,
    root: i32,
    comm: Handle,
    new: Ptr<Handle>,
    codes: Ptr<i32>,
) -> Result {
    spawn(|| Ok(vec![program(command, arguments.cast(), ranks, info)?]), (root, comm), new, codes)
}

pub fn comm_spawn_multiple(
    count: i32,
    commands: Ptr<u8>,
    arguments: Ptr<u8>,
    ranks: Ptr<i32>,
    infos: Ptr<Handle>,
    root: i32,
    comm: Handle,
    new: Ptr<Handle>,
    codes: Ptr<i32>,
) -> Result {
    let (commands, arguments) = (commands.cast::<Ptr<u8>>(), arguments.cast::<Ptr<Ptr<u8>>>());
    let one = |index| {
        let (command, ranks) = (commands.at(index).get()?, ranks.at(index).get()?);
        let arguments = arguments.at(index).get().unwrap_or(Ptr::NULL);
        program(command, arguments, ranks, infos.at(index).get()?)
    };
    spawn(|| (0..crate::args::count(count)?).map(one).collect(), (root, comm), new, codes)
}
