//! Performance variables: the messages and bytes that each route has moved.

use rankwire::Route;

use super::{find, give, give_count, nth, started, tell, tell_text};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm;
use crate::error::{Result, ensure, fail};
use crate::registry::Registry;

#[derive(Clone, Copy)]
struct Variable {
    route: Route,
    is_sent: bool,
    is_bytes: bool,
}

impl Variable {
    fn all() -> impl Iterator<Item = Self> {
        let kinds = [(true, false), (true, true), (false, false), (false, true)];
        let of = move |&route| kinds.map(|(is_sent, is_bytes)| Self { route, is_sent, is_bytes });
        Route::ALL.iter().flat_map(of)
    }

    fn words(self) -> [&'static str; 2] {
        [
            if self.is_bytes { "bytes" } else { "messages" },
            if self.is_sent { "sent" } else { "received" },
        ]
    }

    fn name(self) -> String {
        format!("{}_{}", self.route, self.words().join("_"))
    }

    fn class(self) -> i32 {
        if self.is_bytes { T_PVAR_CLASS_AGGREGATE } else { T_PVAR_CLASS_COUNTER }
    }

    /// Since the rank started.
    fn total(self) -> u64 {
        let stats = comm::any().map(rankwire::tools::stats).unwrap_or_default();
        let tally = if self.is_sent { stats.sent } else { stats.received };
        let both = [false, true].map(|staged| tally.of(self.route, staged));
        both.iter().map(|it| if self.is_bytes { it.bytes } else { it.messages }).sum()
    }
}

/// What one handle has counted while it was started.
struct Counter {
    session: Handle,
    variable: Variable,
    counted: u64,
    /// The variable's total when `counted` was last brought up to date. `None` while it is stopped.
    since: Option<u64>,
}

static SESSIONS: Registry<()> =
    Registry::new("tools session", T_ERR_INVALID_SESSION, T_PVAR_SESSION_NULL);
static COUNTERS: Registry<Counter> =
    Registry::new("performance variable", T_ERR_INVALID_HANDLE, T_PVAR_HANDLE_NULL);

fn handles_in(session: Handle) -> Result<Vec<Handle>> {
    started().and_then(|()| SESSIONS.get(session))?;
    Ok(COUNTERS.filter_map(|handle, it| (it.session == session).then_some(handle)))
}

/// Brings a counter up to date, and gives it to `visit` with its variable's total.
fn with<R>(
    session: Handle,
    handle: Handle,
    visit: impl FnOnce(&mut Counter, u64) -> R,
) -> Result<R> {
    started().and_then(|()| SESSIONS.get(session))?;
    let (owner, variable) = COUNTERS.with(handle, |it| (it.session, it.variable))?;
    ensure!(owner == session, T_ERR_INVALID_HANDLE, "the handle belongs to another session");
    let total = variable.total();
    COUNTERS.with(handle, |counter| {
        if let Some(since) = counter.since.as_mut().filter(|it| **it < total) {
            counter.counted += total - std::mem::replace(since, total);
        }
        visit(counter, total)
    })
}

fn for_each(session: Handle, handle: Handle, visit: fn(&mut Counter, u64)) -> Result {
    let handles = if handle == T_PVAR_ALL_HANDLES { handles_in(session)? } else { vec![handle] };
    handles.into_iter().try_for_each(|handle| with(session, handle, visit))
}

pub(super) fn count() -> i32 {
    Variable::all().count() as i32
}

pub fn t_pvar_get_num(number: Ptr<i32>) -> Result {
    give_count(number, count())
}

pub fn t_pvar_get_index(name: Ptr<u8>, class: i32, index: Ptr<i32>) -> Result {
    let is_it = |it: Variable, name: &[u8]| it.class() == class && it.name().as_bytes() == name;
    find(Variable::all(), name, is_it, index)
}

pub fn t_pvar_get_info(
    index: i32,
    name: Ptr<u8>,
    name_room: Ptr<i32>,
    verbosity: Ptr<i32>,
    class: Ptr<i32>,
    datatype: Ptr<Handle>,
    enumeration: Ptr<Handle>,
    description: Ptr<u8>,
    description_room: Ptr<i32>,
    bind: Ptr<i32>,
    is_read_only: Ptr<i32>,
    is_continuous: Ptr<i32>,
    is_atomic: Ptr<i32>,
) -> Result {
    let variable = nth(Variable::all(), index)?;
    let ([unit, verb], route) = (variable.words(), variable.route);
    tell_text(&variable.name(), name, name_room);
    let text = format!("The {unit} that this rank has {verb} by the route `{route}`.");
    tell_text(&text, description, description_room);
    tell(verbosity, T_VERBOSITY_USER_BASIC);
    tell(class, variable.class());
    tell(datatype, UNSIGNED_LONG_LONG);
    tell(enumeration, T_ENUM_NULL);
    tell(bind, T_BIND_NO_OBJECT);
    tell(is_read_only, 0);
    tell(is_continuous, 0);
    tell(is_atomic, 1);
    Ok(())
}

pub fn t_pvar_session_create(new: Ptr<Handle>) -> Result {
    started().and_then(|()| SESSIONS.publish((), new))
}

pub fn t_pvar_session_free(session: Ptr<Handle>) -> Result {
    handles_in(session.get()?)?.into_iter().try_for_each(|it| COUNTERS.remove(it).map(drop))?;
    SESSIONS.free(session)
}

pub fn t_pvar_handle_alloc(
    session: Handle,
    index: i32,
    _object: Ptr<u8>,
    new: Ptr<Handle>,
    len: Ptr<i32>,
) -> Result {
    let variable = nth(Variable::all(), index)?;
    SESSIONS.get(session).and_then(|()| give(len, 1))?;
    COUNTERS.publish(Counter { session, variable, counted: 0, since: None }, new)
}

pub fn t_pvar_handle_free(session: Handle, handle: Ptr<Handle>) -> Result {
    with(session, handle.get()?, |_, _| ()).and_then(|()| COUNTERS.free(handle).map(drop))
}

pub fn t_pvar_start(session: Handle, handle: Handle) -> Result {
    for_each(session, handle, |it, total| it.since = it.since.or(Some(total)))
}

pub fn t_pvar_stop(session: Handle, handle: Handle) -> Result {
    for_each(session, handle, |it, _| it.since = None)
}

pub fn t_pvar_reset(session: Handle, handle: Handle) -> Result {
    for_each(session, handle, |it, _| it.counted = 0)
}

pub fn t_pvar_read(session: Handle, handle: Handle, value: Ptr<u8>) -> Result {
    give(value.cast(), with(session, handle, |it, _| it.counted)?)
}

pub fn t_pvar_readreset(session: Handle, handle: Handle, value: Ptr<u8>) -> Result {
    with(session, handle, |it, _| give(value.cast(), it.counted).map(|()| it.counted = 0))?
}

pub fn t_pvar_write(session: Handle, handle: Handle, value: Ptr<u8>) -> Result {
    let value = value.cast().get().map_err(|_| fail!(T_ERR_INVALID, "the value is null"))?;
    with(session, handle, |it, _| it.counted = value)
}
