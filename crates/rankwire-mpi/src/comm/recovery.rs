//! Recovery from dead ranks, under the names of ULFM, the MPI Forum's draft for fault tolerance.

use rankwire::Pending;
use rankwire::topology::{Agreed, Agreeing, Shrinking};

use super::{get, group, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
use crate::request::{self, Task, Work};
use crate::status::Outcome;

pub fn comm_revoke(comm: Handle) -> Result {
    get(comm).map(|comm| comm.ranks.revoke())
}

pub fn comm_is_revoked(comm: Handle, flag: Ptr<i32>) -> Result {
    flag.set(get(comm)?.ranks.is_revoked().into())
}

pub fn comm_get_failed(comm: Handle, new: Ptr<Handle>) -> Result {
    group::publish(get(comm)?.ranks.failed(), new)
}

pub fn comm_ack_failed(comm: Handle, count: i32, acknowledged: Ptr<i32>) -> Result {
    ensure!(count >= 0, ERR_ARG, "the count {count} is negative");
    acknowledged.check()?;
    acknowledged.set(get(comm)?.ranks.acknowledge_failures(count as usize) as i32)
}

pub fn comm_failure_ack(comm: Handle) -> Result {
    get(comm).map(|comm| _ = comm.ranks.acknowledge_failures(usize::MAX))
}

pub fn comm_failure_get_acked(comm: Handle, new: Ptr<Handle>) -> Result {
    let ranks = &get(comm)?.ranks;
    let count = ranks.acknowledge_failures(0);
    group::publish(ranks.failed().include(0..count)?, new)
}

fn tell(agreed: Agreed, flag: Ptr<i32>) -> Result {
    flag.set(agreed.flags as i32)?;
    let text = "a rank has failed that not all have acknowledged; call MPIX_Comm_ack_failed";
    ensure!(!agreed.has_new_failures, X_ERR_PROC_FAILED, "{text}");
    Ok(())
}

pub fn comm_agree(comm: Handle, flag: Ptr<i32>) -> Result {
    tell(get(comm)?.ranks.agree(flag.get()? as u32)?, flag)
}

pub fn comm_shrink(comm: Handle, new: Ptr<Handle>) -> Result {
    let comm = new.check().and(get(comm))?;
    publish(Some(comm.child(comm.ranks.shrink()?)), new)
}

/// A vote under way, and what gives the program its result.
struct Voting<V, F> {
    rest: Option<(V, F)>,
    test: fn(&mut V) -> bool,
    result: Result,
}

impl<V: Pending + Send, F: FnOnce(V) -> Result + Send> Task for Voting<V, F> {
    fn test(&mut self) -> bool {
        self.rest.as_mut().is_none_or(|(vote, _)| (self.test)(vote))
    }

    fn outcome(&mut self) -> Outcome {
        if let Some((vote, finish)) = self.rest.take() {
            self.result = finish(vote);
        }
        self.result.clone().into()
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        self.rest.as_mut().map(|(vote, _)| vote as &mut dyn Pending)
    }
}

pub fn comm_iagree(handle: Handle, flag: Ptr<i32>, request: Ptr<Handle>) -> Result {
    let vote = request.check().and(get(handle))?.ranks.iagree(flag.get()? as u32);
    let finish = move |vote: Agreeing| tell(vote.wait()?, flag);
    let task = Voting { rest: Some((vote, finish)), test: Agreeing::test, result: Ok(()) };
    request::publish(handle, Work::Other(Box::new(task)), request)
}

pub fn comm_ishrink(handle: Handle, new: Ptr<Handle>, request: Ptr<Handle>) -> Result {
    let comm = new.check().and(request.check()).and(get(handle))?;
    let vote = comm.ranks.ishrink();
    let finish = move |vote: Shrinking| publish(Some(comm.child(vote.wait()?)), new);
    let task = Voting { rest: Some((vote, finish)), test: Shrinking::test, result: Ok(()) };
    request::publish(handle, Work::Other(Box::new(task)), request)
}
