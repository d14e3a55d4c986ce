//! Converts handles to integers and back.

use crate::args::Handle;
use crate::registry::slot_of;
use crate::{comm, datatype, file, handlers, info, op, p2p, request, session, window};

pub fn to_int(handle: Handle) -> i32 {
    request::handles::sent_to_int(handle).unwrap_or(handle as i32)
}

pub fn from_int(kind: &str, integer: i32) -> Handle {
    let unstamped = integer as u32 as Handle;
    let slot = slot_of(unstamped);
    let made = match kind {
        "Comm" => comm::COMMS.handle_in(slot),
        "Datatype" => datatype::TYPES.handle_in(slot),
        "Errhandler" => handlers::HANDLERS.handle_in(slot),
        "File" => file::FILES.handle_in(slot),
        "Group" => comm::group::GROUPS.handle_in(slot),
        "Info" => info::INFOS.handle_in(slot),
        "Message" => p2p::probe::MESSAGES.handle_in(slot),
        "Op" => op::OPS.handle_in(slot),
        "Request" => request::handles::handle_in(slot),
        "Session" => session::SESSIONS.handle_in(slot),
        "Win" => window::WINDOWS.handle_in(slot),
        _ => None,
    };
    made.unwrap_or(unstamped)
}
