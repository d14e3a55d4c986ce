//! Ports and their names, and connections between jobs that were started separately.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwire::Communicator;
use rankwire::topology::Port;

use super::{get, intra, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Error, Result, ensure, fail};
use crate::info::{self, check_hints};
use crate::registry::lock;

static PORTS: Mutex<Vec<Arc<Port>>> = Mutex::new(Vec::new());

/// MPICH's ABI gives a port's name less room than the standard's.
const NAME_ROOM: i32 = 256;

const NOT_OPEN: &str = "this process has no open port of that name";

/// Makes an inter-communicator with another job. `make` is given the root, and its failure has
/// this class on every rank.
pub(super) fn with_other_job(
    (root, comm): (i32, Handle),
    class: i32,
    new: Ptr<Handle>,
    make: impl FnOnce(&Communicator, usize) -> rankwire::Result<Communicator>,
) -> Result {
    let comm = intra(comm)?;
    new.set(COMM_NULL)?;
    let made = make(&comm.ranks, comm.member(root, ERR_ROOT)?);
    publish(Some(comm.child(made.map_err(|error| fail!(class, "{error}"))?)), new)
}

/// A root's bad argument, as the text that all ranks get.
pub(super) fn text_of(error: Error) -> String {
    error.0.text
}

fn place_of(ports: &[Arc<Port>], name: &[u8]) -> Option<usize> {
    ports.iter().position(|port| port.name().as_bytes() == name.trim_ascii())
}

pub fn open_port(info: Handle, name: Ptr<u8>) -> Result {
    get(COMM_SELF).and(check_hints(info))?;
    let port = Port::open().map_err(|error| fail!(ERR_PORT, "{error}"))?;
    name.set_text(port.name().as_bytes(), NAME_ROOM)?;
    lock(&PORTS).push(Arc::new(port));
    Ok(())
}

pub fn close_port(name: Ptr<u8>) -> Result {
    let (name, mut ports) = (name.text()?, lock(&PORTS));
    let place = place_of(&ports, &name).ok_or_else(|| fail!(ERR_PORT, "{NOT_OPEN}"))?;
    ports.swap_remove(place);
    Ok(())
}

pub fn comm_accept(
    name: Ptr<u8>,
    info: Handle,
    root: i32,
    comm: Handle,
    new: Ptr<Handle>,
) -> Result {
    with_other_job((root, comm), ERR_PORT, new, |ranks, root| {
        ranks.accept(root, || {
            let (name, ports) =
                (check_hints(info).and(name.text()).map_err(text_of)?, lock(&PORTS));
            Ok(Arc::clone(&ports[place_of(&ports, &name).ok_or(NOT_OPEN)?]))
        })
    })
}

pub fn comm_connect(
    name: Ptr<u8>,
    info: Handle,
    root: i32,
    comm: Handle,
    new: Ptr<Handle>,
) -> Result {
    let seconds = |text: Vec<u8>| {
        let text = String::from_utf8_lossy(&text);
        let time = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
        time.ok_or_else(|| format!("the hint `timeout` is {text:?}, and not a number of seconds"))
    };
    with_other_job((root, comm), ERR_PORT, new, |ranks, root| {
        ranks.connect(root, || {
            let patience =
                info::hint(info, "timeout").map_err(text_of)?.map(seconds).transpose()?;
            Ok((name.text().map_err(text_of)?, patience))
        })
    })
}

pub fn comm_join(descriptor: i32, new: Ptr<Handle>) -> Result {
    let alone = get(COMM_SELF)?;
    new.set(COMM_NULL)?;
    ensure!(descriptor >= 0, ERR_ARG, "{descriptor} is no socket");
    // SAFETY: the program keeps it open during the call.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let made = alone.ranks.join_through(socket)?;
    publish(Some(get(COMM_WORLD)?.child(made)), new)
}

pub fn publish_name(service: Ptr<u8>, info: Handle, port: Ptr<u8>) -> Result {
    let (service, port) = (check_hints(info).and(service.text())?, port.text()?);
    let fits = port.len() < NAME_ROOM as usize;
    ensure!(fits, ERR_PORT, "a port's name has fewer than {NAME_ROOM} bytes");
    let is_new = get(COMM_SELF)?.ranks.publish_name(&service, &port);
    let is_new = is_new.map_err(|error| fail!(ERR_SERVICE, "{error}"))?;
    let name = service.escape_ascii();
    ensure!(is_new, ERR_SERVICE, "the name {name} is in use; unpublish it, or pick another");
    Ok(())
}

pub fn unpublish_name(service: Ptr<u8>, info: Handle, port: Ptr<u8>) -> Result {
    let (service, port) = (check_hints(info).and(service.text())?, port.text()?);
    let was_there = get(COMM_SELF)?.ranks.unpublish_name(&service, &port);
    let was_there = was_there.map_err(|error| fail!(ERR_SERVICE, "{error}"))?;
    ensure!(was_there, ERR_SERVICE, "that port is not published as {}", service.escape_ascii());
    Ok(())
}

pub fn lookup_name(service: Ptr<u8>, info: Handle, port: Ptr<u8>) -> Result {
    let service = check_hints(info).and(service.text())?;
    let found = get(COMM_SELF)?.ranks.lookup_name(&service);
    let found = found.map_err(|error| fail!(ERR_NAME, "{error}"))?.ok_or_else(|| {
        fail!(
            ERR_NAME,
            "nothing is published as {}; jobs that were started separately share names only \
             through RANKWIRE_NAMES",
            service.escape_ascii()
        )
    })?;
    port.set_text(&found, NAME_ROOM).map(drop)
}
