//! Control variables: the settings, each as the text that its environment variable would hold.

use rankwire::tools::Setting;

use super::{find, give, give_count, nth, started, tell, tell_text};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::environment;
use crate::error::{Result, ensure, fail};
use crate::registry::Registry;

/// The room that a value needs. Some are paths.
const LONGEST: i32 = libc::PATH_MAX;

static HANDLES: Registry<Setting> =
    Registry::new("control variable", T_ERR_INVALID_HANDLE, T_CVAR_HANDLE_NULL);

pub(super) fn count() -> i32 {
    Setting::all().len() as i32
}

pub fn t_cvar_get_num(number: Ptr<i32>) -> Result {
    give_count(number, count())
}

pub fn t_cvar_get_index(name: Ptr<u8>, index: Ptr<i32>) -> Result {
    find(Setting::all(), name, |it, name| it.name.as_bytes() == name, index)
}

pub fn t_cvar_get_info(
    index: i32,
    name: Ptr<u8>,
    name_room: Ptr<i32>,
    verbosity: Ptr<i32>,
    datatype: Ptr<Handle>,
    enumeration: Ptr<Handle>,
    description: Ptr<u8>,
    description_room: Ptr<i32>,
    bind: Ptr<i32>,
    scope: Ptr<i32>,
) -> Result {
    let setting = nth(Setting::all(), index)?;
    tell_text(setting.name, name, name_room);
    tell_text(setting.help, description, description_room);
    tell(verbosity, T_VERBOSITY_USER_BASIC);
    tell(datatype, CHAR);
    tell(enumeration, T_ENUM_NULL);
    tell(bind, T_BIND_NO_OBJECT);
    tell(scope, T_SCOPE_LOCAL);
    Ok(())
}

pub fn t_cvar_handle_alloc(
    index: i32,
    _object: Ptr<u8>,
    new: Ptr<Handle>,
    len: Ptr<i32>,
) -> Result {
    let setting = nth(Setting::all(), index)?;
    give(len, LONGEST).and(give(new, T_CVAR_HANDLE_NULL))?;
    HANDLES.publish(setting, new)
}

pub fn t_cvar_handle_free(handle: Ptr<Handle>) -> Result {
    started().and_then(|()| HANDLES.free(handle).map(drop))
}

pub fn t_cvar_read(handle: Handle, value: Ptr<u8>) -> Result {
    let setting = started().and_then(|()| HANDLES.get(handle))?;
    value.set_text(setting.value().as_bytes(), LONGEST).map(drop)
}

pub fn t_cvar_write(handle: Handle, value: Ptr<u8>) -> Result {
    let setting = started().and_then(|()| HANDLES.get(handle))?;
    let is_too_late = environment::has_joined();
    ensure!(!is_too_late, T_ERR_CVAR_SET_NEVER, "settings are read once, when MPI starts");
    setting.set(&String::from_utf8_lossy(&value.text()?)).map_err(|it| fail!(T_ERR_INVALID, "{it}"))
}
