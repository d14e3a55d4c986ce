//! Info objects: ordered keys and values.

use rankwire::{Backend, Device};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::registry::Registry;

pub type Info = Vec<(Vec<u8>, Vec<u8>)>;

pub static INFOS: Registry<Info> = Registry::new("info object", ERR_INFO, INFO_NULL);

pub fn get(handle: Handle) -> Result<Info> {
    if handle == INFO_ENV { Ok(environment()) } else { INFOS.get(handle) }
}

pub fn has_hint(handle: Handle, key: &str, value: &str) -> bool {
    get(handle).is_ok_and(|info| info.contains(&(key.into(), value.into())))
}

/// The hints in an info object, which may be null.
pub fn hints(handle: Handle) -> Result<Info> {
    if handle == INFO_NULL { Ok(Info::new()) } else { get(handle) }
}

/// The value of one of those.
pub fn hint(handle: Handle, key: &str) -> Result<Option<Vec<u8>>> {
    Ok(hints(handle)?.into_iter().find(|entry| entry.0 == key.as_bytes()).map(|entry| entry.1))
}

/// Checks that a handle is one of hints, or null.
pub fn check_hints(handle: Handle) -> Result {
    hints(handle).map(drop)
}

/// The key and value that name the kinds of memory in which a buffer may lie.
pub fn memory_kinds() -> (Vec<u8>, Vec<u8>) {
    let present = Backend::ALL.iter().filter(|&&backend| Device::count(backend) > 0);
    let gpus = present.map(|backend| backend.description().mpi_name);
    let kinds: Vec<_> = ["mpi", "system"].into_iter().chain(gpus).collect();
    (b"mpi_memory_alloc_kinds".into(), kinds.join(",").into())
}

fn environment() -> Info {
    let command = std::env::args_os().next().map(|it| (b"command".into(), it.into_encoded_bytes()));
    // The answer is the same before MPI_Init and after MPI_Finalize.
    let size = std::env::var("PMI_SIZE").unwrap_or_else(|_| "1".to_owned());
    command.into_iter().chain([(b"maxprocs".into(), size.into())]).collect()
}

fn read_key(key: Ptr<u8>) -> Result<Vec<u8>> {
    let key = key.text()?;
    let fits = (1..MAX_INFO_KEY as usize).contains(&key.len());
    ensure!(fits, ERR_INFO_KEY, "a key has 1 to {} bytes", MAX_INFO_KEY - 1);
    Ok(key)
}

fn find(info: Handle, key: Ptr<u8>, flag: Ptr<i32>) -> Result<Option<Vec<u8>>> {
    let key = read_key(key)?;
    let value = get(info)?.into_iter().find(|entry| entry.0 == key).map(|entry| entry.1);
    flag.set(value.is_some().into()).map(|()| value)
}

pub fn info_create(new: Ptr<Handle>) -> Result {
    INFOS.publish(Info::new(), new)
}

pub fn info_create_env(_argc: i32, _argv: Ptr<u8>, new: Ptr<Handle>) -> Result {
    info_dup(INFO_ENV, new)
}

pub fn abi_get_info(new: Ptr<Handle>) -> Result {
    let keys = ["mpi_aint_size", "mpi_count_size", "mpi_offset_size"];
    INFOS.publish(keys.map(|key| (key.into(), size_of::<i64>().to_string().into())).into(), new)
}

pub fn info_dup(info: Handle, new: Ptr<Handle>) -> Result {
    INFOS.publish(get(info)?, new)
}

pub fn info_free(info: Ptr<Handle>) -> Result {
    INFOS.free(info).map(drop)
}

pub fn info_set(info: Handle, key: Ptr<u8>, value: Ptr<u8>) -> Result {
    set(info, key, value.text()?)
}

pub fn set(info: Handle, key: Ptr<u8>, value: Vec<u8>) -> Result {
    let key = read_key(key)?;
    let fits = value.len() <= MAX_INFO_VAL as usize;
    ensure!(fits, ERR_INFO_VALUE, "a value has at most {MAX_INFO_VAL} bytes");
    INFOS.with(info, |info| match info.iter_mut().find(|entry| entry.0 == key) {
        Some(entry) => entry.1 = value,
        None => info.push((key, value)),
    })
}

pub fn info_delete(info: Handle, key: Ptr<u8>) -> Result {
    let key = read_key(key)?;
    let removed = INFOS.with(info, |info| info.extract_if(.., |entry| entry.0 == key).count())?;
    ensure!(removed > 0, ERR_INFO_NOKEY, "there is no key {}", key.escape_ascii());
    Ok(())
}

pub fn info_get(info: Handle, key: Ptr<u8>, len: i32, value: Ptr<u8>, flag: Ptr<i32>) -> Result {
    ensure!(len >= 0, ERR_ARG, "the length {len} is negative");
    find(info, key, flag)?.map_or(Ok(()), |it| value.set_text(&it, len.saturating_add(1)).map(drop))
}

pub fn info_get_string(
    info: Handle,
    key: Ptr<u8>,
    room: Ptr<i32>,
    value: Ptr<u8>,
    flag: Ptr<i32>,
) -> Result {
    let Some(found) = find(info, key, flag)? else { return Ok(()) };
    if room.get()? > 0 {
        value.set_text(&found, room.get()?)?;
    }
    room.set(found.len() as i32 + 1)
}

pub fn info_get_valuelen(info: Handle, key: Ptr<u8>, len: Ptr<i32>, flag: Ptr<i32>) -> Result {
    find(info, key, flag)?.map_or(Ok(()), |value| len.set(value.len() as i32))
}

pub fn info_get_nkeys(info: Handle, count: Ptr<i32>) -> Result {
    count.set(get(info)?.len() as i32)
}

pub fn info_get_nthkey(info: Handle, n: i32, key: Ptr<u8>) -> Result {
    let info = get(info)?;
    let entry = info.get(n as usize).ok_or_else(|| fail!(ERR_ARG, "there is no key number {n}"))?;
    key.set_text(&entry.0, MAX_INFO_KEY).map(drop)
}
