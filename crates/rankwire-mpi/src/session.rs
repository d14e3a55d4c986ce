//! Sessions, and their process sets.

use std::sync::{Arc, Mutex};

use rankwire::topology::Group;

use crate::abi::*;
use crate::args::{Handle, Integers, Ptr};
use crate::comm::{self, group};
use crate::error::{Result, ensure, fail};
use crate::handlers::{Handler, Kind};
use crate::info::{self, INFOS, check_hints};
use crate::p2p::buffered::{self, Attachment};
use crate::registry::Registry;
use crate::{environment, request};

pub struct Session {
    level: &'static str,
    pub handler: Mutex<Handler>,
    pub attachment: Attachment,
}

pub static SESSIONS: Registry<Arc<Session>> = Registry::new("session", ERR_SESSION, SESSION_NULL);

const LEVELS: [(&str, i32); 4] = [
    ("MPI_THREAD_SINGLE", THREAD_SINGLE),
    ("MPI_THREAD_FUNNELED", THREAD_FUNNELED),
    ("MPI_THREAD_SERIALIZED", THREAD_SERIALIZED),
    ("MPI_THREAD_MULTIPLE", THREAD_MULTIPLE),
];

/// Each process set, with the communicator that has its ranks.
const SETS: [(&str, Handle); 2] = [("mpi://WORLD", COMM_WORLD), ("mpi://SELF", COMM_SELF)];

fn process_set(session: Handle, name: Ptr<u8>) -> Result<Group> {
    let name = SESSIONS.get(session).and_then(|_| name.text())?;
    let found = SETS.iter().find(|(known, _)| known.as_bytes().eq_ignore_ascii_case(&name));
    let (_, comm) = found.ok_or_else(|| {
        fail!(
            ERR_ARG,
            "there is no process set {}; MPI_Session_get_nth_pset lists them",
            name.escape_ascii()
        )
    })?;
    Ok(comm::get(*comm)?.ranks.group())
}

pub fn session_init(info: Handle, handler: Handle, new: Ptr<Handle>) -> Result {
    let handler = Handler::of(handler, Kind::Session)?;
    let start = || {
        new.set(SESSION_NULL)?;
        let wish = info::hints(info)?.into_iter().find(|it| it.0 == b"thread_level");
        let wish = wish.map_or(b"MPI_THREAD_MULTIPLE".into(), |it| it.1);
        let level =
            LEVELS.into_iter().find(|it| it.0.as_bytes().eq_ignore_ascii_case(wish.trim_ascii()));
        let (name, level) = level.ok_or_else(|| {
            fail!(
                ERR_ARG,
                "the thread_level {} is not the likes of MPI_THREAD_SINGLE",
                wish.escape_ascii()
            )
        })?;
        environment::begin_session(level)?;
        let session =
            Session { level: name, handler: handler.clone().into(), attachment: None.into() };
        SESSIONS.publish(Arc::new(session), new)
    };
    start().map_err(|error| error.for_handler(SESSION_NULL, handler))
}

pub fn session_finalize(place: Ptr<Handle>) -> Result {
    let handle = place.get()?;
    let flushed = session_flush_buffer(handle).map_err(|error| error.on(handle));
    flushed.and_then(|()| SESSIONS.free(place))?;
    request::reap_orphans();
    environment::end_session();
    Ok(())
}

pub fn session_get_info(session: Handle, hints_in_use: Ptr<Handle>) -> Result {
    let level = (b"thread_level".into(), SESSIONS.get(session)?.level.into());
    INFOS.publish(vec![level, info::memory_kinds()], hints_in_use)
}

pub fn session_get_num_psets(session: Handle, info: Handle, count: Ptr<i32>) -> Result {
    SESSIONS.get(session).and(check_hints(info)).and_then(|()| count.set(SETS.len() as i32))
}

pub fn session_get_nth_pset(
    session: Handle,
    info: Handle,
    n: i32,
    room: Ptr<i32>,
    name: Ptr<u8>,
) -> Result {
    SESSIONS.get(session).and(check_hints(info))?;
    let (found, _) =
        SETS.get(n as usize).ok_or_else(|| fail!(ERR_ARG, "there is no process set number {n}"))?;
    ensure!(room.get()? >= 0, ERR_ARG, "the length of the name is negative");
    if room.get()? > 0 {
        name.set_text(found.as_bytes(), room.get()?)?;
    }
    room.set(found.len() as i32 + 1)
}

pub fn session_get_pset_info(session: Handle, name: Ptr<u8>, info: Ptr<Handle>) -> Result {
    let size = process_set(session, name)?.size();
    INFOS.publish(vec![(b"mpi_size".into(), size.to_string().into())], info)
}

pub fn group_from_session_pset(session: Handle, name: Ptr<u8>, new: Ptr<Handle>) -> Result {
    group::publish(process_set(session, name)?, new)
}

pub fn session_attach_buffer(session: Handle, address: Ptr<u8>, size: i64) -> Result {
    buffered::attach(&SESSIONS.get(session)?.attachment, address, size)
}

pub fn session_detach_buffer(session: Handle, address: Ptr<u8>, size: Integers) -> Result {
    buffered::detach(&SESSIONS.get(session)?.attachment, address, size)
}

pub fn session_flush_buffer(session: Handle) -> Result {
    buffered::flush(&SESSIONS.get(session)?.attachment).finish().result
}

pub fn session_iflush_buffer(session: Handle, new: Ptr<Handle>) -> Result {
    new.check()?;
    request::publish(session, buffered::flush(&SESSIONS.get(session)?.attachment), new)
}
