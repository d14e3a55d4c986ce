//! The objects behind a driver's handles.

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::entry::{Error, Outcome, require};
use crate::state::misuse;

/// Any of the handle types. Callers never look behind one.
pub type Handle = usize;

static OBJECTS: Mutex<BTreeMap<Handle, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

/// Gives an object a handle that is never reused, so that stale ones are caught.
pub fn insert(object: impl Any + Send + Sync) -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    let handle = NEXT.fetch_add(16, Ordering::Relaxed);
    OBJECTS.lock().unwrap().insert(handle, Arc::new(object));
    handle
}

/// The object behind a handle. A stale handle ends the process.
pub fn get<T: Any + Send + Sync>(handle: Handle) -> Outcome<Arc<T>> {
    require(handle != 0, Error::NullHandle)?;
    let object = OBJECTS.lock().unwrap().get(&handle).cloned();
    let object = object.and_then(|object| object.downcast().ok());
    Ok(object.unwrap_or_else(|| misuse(&format!("use of a dead {}", type_name::<T>()))))
}

/// Every live object of one type.
pub fn all<T: Any + Send + Sync>() -> Vec<Arc<T>> {
    OBJECTS.lock().unwrap().values().filter_map(|object| object.clone().downcast().ok()).collect()
}

/// Makes a handle stale.
pub fn remove<T: Any + Send + Sync>(handle: Handle) -> Outcome<Arc<T>> {
    let object = get::<T>(handle)?;
    OBJECTS.lock().unwrap().remove(&handle);
    Ok(object)
}
