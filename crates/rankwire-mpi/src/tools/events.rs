//! Enumerations, events and their sources. The standard lets a library have none, and rankwire has
//! none, so every index, name and handle is an invalid one.

use super::{give_count, started};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, fail};

pub fn t_event_get_num(count: Ptr<i32>) -> Result {
    give_count(count, 0)
}

pub use t_event_get_num as t_source_get_num;

type Void = Ptr<u8>;
type Int = Ptr<i32>;
type Count = Ptr<i64>;
type New = Ptr<Handle>;

macro_rules! refused {
    ($($name:ident($($parameter:ty),*) => $code:ident;)*) => {$(
        pub fn $name($(_: $parameter),*) -> Result {
            started().and(Err(fail!($code, "there are no enumerations, events or sources")))
        }
    )*};
}

refused! {
    t_enum_get_info(Handle, Int, Void, Int) => T_ERR_INVALID_HANDLE;
    t_enum_get_item(Handle, i32, Int, Void, Int) => T_ERR_INVALID_HANDLE;
    t_event_callback_get_info(Handle, i32, New) => T_ERR_INVALID_HANDLE;
    t_event_callback_set_info(Handle, i32, Handle) => T_ERR_INVALID_HANDLE;
    t_event_copy(Handle, Void) => T_ERR_INVALID_HANDLE;
    t_event_get_index(Void, Int) => T_ERR_INVALID_NAME;
    t_event_get_info(i32, Void, Int, Int, New, Count, Int, New, New, Void, Int, Int) => T_ERR_INVALID_INDEX;
    t_event_get_source(Handle, Int) => T_ERR_INVALID_HANDLE;
    t_event_get_timestamp(Handle, Count) => T_ERR_INVALID_HANDLE;
    t_event_handle_alloc(i32, Void, Handle, New) => T_ERR_INVALID_INDEX;
    t_event_handle_free(Handle, Void, Handle) => T_ERR_INVALID_HANDLE;
    t_event_handle_get_info(Handle, New) => T_ERR_INVALID_HANDLE;
    t_event_handle_set_info(Handle, Handle) => T_ERR_INVALID_HANDLE;
    t_event_read(Handle, i32, Void) => T_ERR_INVALID_HANDLE;
    t_event_register_callback(Handle, i32, Handle, Void, Handle) => T_ERR_INVALID_HANDLE;
    t_event_set_dropped_handler(Handle, Handle) => T_ERR_INVALID_HANDLE;
    t_source_get_info(i32, Void, Int, Void, Int, Int, Count, Count, New) => T_ERR_INVALID_INDEX;
    t_source_get_timestamp(i32, Count) => T_ERR_INVALID_INDEX;
}
