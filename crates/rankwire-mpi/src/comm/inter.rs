//! Inter-communicators, and communicators that are made from groups alone.

use rankwire::Communicator;
use rankwire::topology::Group;

use super::{Comm, comm_free, get, group, intra, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
use crate::handlers::{self, Handler};
use crate::info::check_hints;
use crate::p2p::checked_tag;
use crate::registry::Shared;

fn inter(handle: Handle) -> Result<Shared<Comm>> {
    let comm = get(handle)?;
    ensure!(comm.ranks.is_inter(), ERR_COMM, "this call takes only an inter-communicator");
    Ok(comm)
}

pub fn comm_remote_size(comm: Handle, size: Ptr<i32>) -> Result {
    size.set(inter(comm)?.ranks.remote_size() as i32)
}

pub fn comm_remote_group(comm: Handle, new: Ptr<Handle>) -> Result {
    group::publish(inter(comm)?.ranks.remote_group(), new)
}

pub fn intercomm_create(
    local: Handle,
    leader: i32,
    peers: Handle,
    remote_leader: i32,
    tag: i32,
    new: Ptr<Handle>,
) -> Result {
    let local = intra(local)?;
    new.set(COMM_NULL)?;
    let leader = local.member(leader, ERR_RANK)?;
    let check = || -> Result<_> {
        let peers = get(peers)?;
        Ok((peers.member(remote_leader, ERR_RANK)?, checked_tag(tag)?, peers))
    };
    // A leader with bad arguments still makes the call, so that its group does not wait.
    let checked = (leader == local.ranks.rank()).then(check).transpose();
    let bridge =
        checked.iter().flatten().next().map(|(rank, tag, peers)| (&peers.ranks, *rank, *tag));
    let made = local.ranks.connect_groups(leader, bridge);
    checked?;
    publish(Some(local.child(made?)), new)
}

pub fn intercomm_merge(comm: Handle, is_high: i32, new: Ptr<Handle>) -> Result {
    let comm = inter(comm)?;
    new.check()?;
    publish(Some(comm.child(comm.ranks.merge(is_high != 0)?)), new)
}

pub fn comm_create_from_group(
    members: Handle,
    tag: Ptr<u8>,
    info: Handle,
    handler: Handle,
    new: Ptr<Handle>,
) -> Result {
    without_parent((tag, info, handler), new, |ranks, tag| {
        Ok(ranks.create_from_group(&group::get(members)?, tag)?)
    })
}

pub fn intercomm_create_from_groups(
    local: Handle,
    leader: i32,
    remote: Handle,
    remote_leader: i32,
    tag: Ptr<u8>,
    info: Handle,
    handler: Handle,
    new: Ptr<Handle>,
) -> Result {
    without_parent((tag, info, handler), new, |ranks, tag| {
        let local = group::get(local)?;
        let leads = local.rank() == Some(leader as usize);
        // Only the leader's remote group has a meaning.
        let other: Option<Group> = if leads { Some(group::get(remote)?) } else { None };
        if local.size() == 0 || remote == GROUP_EMPTY {
            return Ok(None);
        }
        let remote = (other.as_ref().unwrap_or(&local), remote_leader as usize);
        Ok(Some(ranks.connect_from_groups((&local, leader as usize), remote, tag)?))
    })
}

/// Makes a communicator whose handler is given, and also hears of the errors of its making.
fn without_parent(
    (tag, info, handler): (Ptr<u8>, Handle, Handle),
    new: Ptr<Handle>,
    make: impl FnOnce(&Communicator, &[u8]) -> Result<Option<Communicator>>,
) -> Result {
    let ranks = super::any().ok_or_else(super::not_running)?;
    Ptr::lend(COMM_NULL, |stand_in| {
        publish(Some(Comm::new(ranks.clone(), Handler::FATAL)), stand_in)?;
        let handle = stand_in.get()?;
        let made = handlers::comm_set_errhandler(handle, handler).and_then(|()| {
            let make = || {
                let tag = new.set(COMM_NULL).and(check_hints(info)).and(tag.text())?;
                let fits = tag.len() <= MAX_STRINGTAG_LEN as usize;
                ensure!(fits, ERR_ARG, "a tag has at most {MAX_STRINGTAG_LEN} bytes");
                let parent = get(handle)?;
                publish(make(ranks, &tag)?.map(|ranks| parent.child(ranks)), new)
            };
            make().map_err(|error| error.on(handle))
        });
        made.and(comm_free(stand_in))
    })
}
