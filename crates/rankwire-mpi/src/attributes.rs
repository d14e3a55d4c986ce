//! Attributes that the program caches on communicators, datatypes and windows, and their names.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{self, Result, fail, returned};
use crate::registry::{FIRST_SLOT, lock};
use crate::{comm, datatype, window};

type CopyFn = unsafe extern "C" fn(Handle, i32, Ptr<u8>, Ptr<u8>, *mut Ptr<u8>, *mut i32) -> i32;
type DeleteFn = unsafe extern "C" fn(Handle, i32, Ptr<u8>, Ptr<u8>) -> i32;

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Comm,
    Datatype,
    Window,
}

/// It stays valid, even if it has been freed, while an attribute has it.
pub struct Key {
    id: i32,
    owner: Owner,
    copy: Ptr<u8>,
    delete: Ptr<u8>,
    state: Ptr<u8>,
}

/// In the order in which they were set.
pub type Attributes = Mutex<Vec<(Arc<Key>, Ptr<u8>)>>;

static KEYS: Mutex<BTreeMap<i32, Weak<Key>>> = Mutex::new(BTreeMap::new());
static NOT_FREED: Mutex<BTreeMap<i32, Arc<Key>>> = Mutex::new(BTreeMap::new());

impl Drop for Key {
    fn drop(&mut self) {
        lock(&KEYS).remove(&self.id);
    }
}

fn create(owner: Owner, copy: Ptr<u8>, delete: Ptr<u8>, new: Ptr<i32>, state: Ptr<u8>) -> Result {
    static NEXT: AtomicI32 = AtomicI32::new(FIRST_SLOT as i32);
    let id = NEXT.fetch_add(1, Relaxed);
    new.set(id)?;
    let key = Arc::new(Key { id, owner, copy, delete, state });
    lock(&KEYS).insert(id, Arc::downgrade(&key));
    lock(&NOT_FREED).insert(id, key);
    Ok(())
}

fn key(owner: Owner, id: i32) -> Result<Arc<Key>> {
    let found = lock(&KEYS).get(&id).and_then(Weak::upgrade);
    let found = found.filter(|key| key.owner == owner);
    found.ok_or_else(|| fail!(ERR_KEYVAL, "{id} is not a key that was made for such objects"))
}

/// A key may be freed again while it is in use, as by a delete function that runs for each object.
fn free(owner: Owner, id: Ptr<i32>) -> Result {
    let freed = key(owner, id.get()?)?;
    lock(&NOT_FREED).remove(&freed.id);
    id.set(KEYVAL_INVALID)
}

fn value(attributes: &Attributes, key: &Key) -> Option<Ptr<u8>> {
    lock(attributes).iter().find(|(other, _)| other.id == key.id).map(|(_, value)| *value)
}

fn get(attributes: &Attributes, key: Arc<Key>, out: Ptr<u8>, flag: Ptr<i32>) -> Result {
    let value = value(attributes, &key);
    flag.set(value.is_some().into())?;
    value.map_or(Ok(()), |value| out.cast().set(value))
}

fn delete(attributes: &Attributes, object: Handle, key: Arc<Key>) -> Result {
    // SAFETY: this is a delete function, of the one shape that all kinds of object share.
    let callback: Option<DeleteFn> = unsafe { key.delete.callback() };
    if let (Some(value), Some(callback)) = (value(attributes, &key), callback) {
        // SAFETY: the program gave it for this call.
        returned(unsafe { callback(object, key.id, value, key.state) })?;
    }
    lock(attributes).retain(|(other, _)| other.id != key.id);
    Ok(())
}

fn set(attributes: &Attributes, object: Handle, key: Arc<Key>, value: Ptr<u8>) -> Result {
    delete(attributes, object, Arc::clone(&key)).map(|()| lock(attributes).push((key, value)))
}

/// The newest goes first, as the standard asks of `MPI_COMM_SELF`.
pub fn delete_all(attributes: &Attributes, object: Handle) -> Result {
    let newest = || lock(attributes).last().map(|(key, _)| Arc::clone(key));
    while let Some(key) = newest() {
        delete(attributes, object, key)?;
    }
    Ok(())
}

/// What a duplicate of the object starts with.
pub fn copy_all(attributes: &Attributes, object: Handle) -> Result<Attributes> {
    let (originals, mut copies) = (lock(attributes).clone(), Vec::new());
    for (key, value) in originals {
        let (mut copy, mut keep) = (value, i32::from(key.copy.address() == COMM_DUP_FN));
        // SAFETY: this is a copy function unless it is the constant that was just ruled out.
        if let (0, Some(callback)) = (keep, unsafe { key.copy.callback::<CopyFn>() }) {
            // SAFETY: the program gave it for this call.
            returned(unsafe { callback(object, key.id, key.state, value, &mut copy, &mut keep) })?;
        }
        copies.extend((keep != 0).then_some((key, copy)));
    }
    Ok(Mutex::new(copies))
}

/// The program gets a pointer to the value, which must stay.
fn predefined(id: i32, comm: &comm::Comm) -> Option<&'static AtomicI32> {
    static VALUES: [AtomicI32; 8] = [const { AtomicI32::new(0) }; 8];
    let value = match id {
        TAG_UB => i32::MAX,
        IO => ANY_SOURCE,
        HOST => PROC_NULL,
        WTIME_IS_GLOBAL => 0,
        APPNUM => comm.ranks.program_index()?.try_into().ok()?,
        UNIVERSE_SIZE => comm.ranks.universe_size()?.try_into().ok()?,
        LASTUSEDCODE => error::last_used_class(),
        X_FT => comm.ranks.outlives_ranks().into(),
        _ => return None,
    };
    Some(&VALUES[(id - TAG_UB) as usize]).inspect(|place| place.store(value, Relaxed))
}

pub fn comm_create_keyval(copy: Ptr<u8>, delete: Ptr<u8>, new: Ptr<i32>, state: Ptr<u8>) -> Result {
    create(Owner::Comm, copy, delete, new, state)
}

pub fn comm_free_keyval(id: Ptr<i32>) -> Result {
    free(Owner::Comm, id)
}

pub fn comm_set_attr(comm: Handle, id: i32, value: Ptr<u8>) -> Result {
    set(&comm::get(comm)?.attributes, comm, key(Owner::Comm, id)?, value)
}

pub fn comm_get_attr(comm: Handle, id: i32, out: Ptr<u8>, flag: Ptr<i32>) -> Result {
    let comm = comm::get(comm)?;
    if !(TAG_UB..=X_FT).contains(&id) {
        return get(&comm.attributes, key(Owner::Comm, id)?, out, flag);
    }
    let value = predefined(id, &comm);
    flag.set(value.is_some().into())?;
    value.map_or(Ok(()), |value| out.cast().set(value))
}

pub fn comm_delete_attr(comm: Handle, id: i32) -> Result {
    delete(&comm::get(comm)?.attributes, comm, key(Owner::Comm, id)?)
}

pub use {
    comm_create_keyval as keyval_create, comm_delete_attr as attr_delete,
    comm_free_keyval as keyval_free, comm_get_attr as attr_get, comm_set_attr as attr_put,
};

pub fn type_create_keyval(copy: Ptr<u8>, delete: Ptr<u8>, new: Ptr<i32>, state: Ptr<u8>) -> Result {
    create(Owner::Datatype, copy, delete, new, state)
}

pub fn type_free_keyval(id: Ptr<i32>) -> Result {
    free(Owner::Datatype, id)
}

pub fn type_set_attr(datatype: Handle, id: i32, value: Ptr<u8>) -> Result {
    set(&datatype::get(datatype)?.attributes, datatype, key(Owner::Datatype, id)?, value)
}

pub fn type_get_attr(datatype: Handle, id: i32, out: Ptr<u8>, flag: Ptr<i32>) -> Result {
    get(&datatype::get(datatype)?.attributes, key(Owner::Datatype, id)?, out, flag)
}

pub fn type_delete_attr(datatype: Handle, id: i32) -> Result {
    delete(&datatype::get(datatype)?.attributes, datatype, key(Owner::Datatype, id)?)
}

pub fn win_create_keyval(copy: Ptr<u8>, delete: Ptr<u8>, new: Ptr<i32>, state: Ptr<u8>) -> Result {
    create(Owner::Window, copy, delete, new, state)
}

pub fn win_free_keyval(id: Ptr<i32>) -> Result {
    free(Owner::Window, id)
}

pub fn win_set_attr(window: Handle, id: i32, value: Ptr<u8>) -> Result {
    set(&window::get(window)?.attributes, window, key(Owner::Window, id)?, value)
}

pub fn win_get_attr(window: Handle, id: i32, out: Ptr<u8>, flag: Ptr<i32>) -> Result {
    static MODEL: i32 = WIN_UNIFIED;
    let window = window::get(window)?;
    let address = match id {
        WIN_BASE => window.base,
        WIN_SIZE => (&raw const window.size).expose_provenance(),
        WIN_DISP_UNIT => (&raw const window.unit).expose_provenance(),
        WIN_CREATE_FLAVOR => (&raw const window.flavor).expose_provenance(),
        WIN_MODEL => (&raw const MODEL).expose_provenance(),
        _ => return get(&window.attributes, key(Owner::Window, id)?, out, flag),
    };
    flag.set(1).and(out.cast().set(address))
}

pub fn win_delete_attr(window: Handle, id: i32) -> Result {
    delete(&window::get(window)?.attributes, window, key(Owner::Window, id)?)
}

pub fn win_set_name(window: Handle, name: Ptr<u8>) -> Result {
    *lock(&window::get(window)?.name) = name.text()?;
    Ok(())
}

pub fn win_get_name(window: Handle, name: Ptr<u8>, len: Ptr<i32>) -> Result {
    if window == WIN_NULL {
        return len.set(name.set_text(b"MPI_WIN_NULL", MAX_OBJECT_NAME)?);
    }
    len.set(name.set_text(&lock(&window::get(window)?.name), MAX_OBJECT_NAME)?)
}

pub fn comm_set_name(comm: Handle, name: Ptr<u8>) -> Result {
    *lock(&comm::get(comm)?.name) = name.text()?;
    Ok(())
}

pub fn comm_get_name(comm: Handle, name: Ptr<u8>, len: Ptr<i32>) -> Result {
    if comm == COMM_NULL {
        return len.set(name.set_text(b"MPI_COMM_NULL", MAX_OBJECT_NAME)?);
    }
    len.set(name.set_text(&lock(&comm::get(comm)?.name), MAX_OBJECT_NAME)?)
}

pub fn type_set_name(datatype: Handle, name: Ptr<u8>) -> Result {
    *lock(&datatype::get(datatype)?.name) = name.text()?;
    Ok(())
}

pub fn type_get_name(datatype: Handle, name: Ptr<u8>, len: Ptr<i32>) -> Result {
    if datatype == DATATYPE_NULL {
        return len.set(name.set_text(b"MPI_DATATYPE_NULL", MAX_OBJECT_NAME)?);
    }
    len.set(name.set_text(&lock(&datatype::get(datatype)?.name), MAX_OBJECT_NAME)?)
}
