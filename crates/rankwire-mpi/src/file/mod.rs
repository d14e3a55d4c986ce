//! Files: their opening and closing, and what a program can ask of them.

pub mod access;
pub mod representation;
pub mod view;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rankwire::file::raw::{Mode, RawFile, SharedPointer, Sieving};

use self::view::Cursor;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::{self, group};
use crate::error::{Error, Result, ensure, fail};
use crate::handlers::Handler;
use crate::info::{self, Info};
use crate::registry::{Registry, lock};
use crate::request::{Origin, Work};

/// The hints that take effect: the bytes in an aggregator's domain, and the number of aggregators.
const HINTS: [&str; 2] = ["cb_buffer_size", "cb_nodes"];

/// ROMIO's hint for data sieving in writes, and its values.
const SIEVING_HINT: &str = "romio_ds_write";
const SIEVING: [(&str, Sieving); 3] = [
    ("automatic", Sieving::Automatic),
    ("enable", Sieving::Enabled),
    ("disable", Sieving::Disabled),
];

/// What programs put before a path to tell other libraries which driver to use.
const DRIVERS: [&str; 7] = ["ufs:", "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:", "beegfs:"];

pub struct File {
    raw: RawFile,
    /// In bytes of the view.
    shared: SharedPointer,
    /// The communicator that it was opened on, whose worker it shares.
    parent: Origin,
    name: Vec<u8>,
    amode: i32,
    cursor: Mutex<Cursor>,
    /// The split collective call that has begun.
    split: Mutex<Option<Work>>,
    /// The values that [`HINTS`] have been given, or 0.
    hints: Mutex<[usize; 2]>,
    pub handler: Mutex<Handler>,
}

pub static FILES: Registry<Arc<File>> = Registry::new("file", ERR_FILE, FILE_NULL);

/// That of `MPI_FILE_NULL`, which new files start with.
pub static DEFAULT_HANDLER: Mutex<Handler> = Mutex::new(Handler::RETURN);

fn path_of(name: &[u8]) -> PathBuf {
    let bare = DRIVERS.iter().find_map(|driver| name.strip_prefix(driver.as_bytes()));
    OsString::from_vec(bare.unwrap_or(name).to_vec()).into()
}

fn mode_of(amode: i32) -> Result<Mode> {
    let has = |flags: i32| amode & flags != 0;
    let access = amode & (MODE_RDONLY | MODE_RDWR | MODE_WRONLY);
    ensure!((0..2 * MODE_WRONLY).contains(&amode), ERR_AMODE, "{amode} has unknown bits");
    ensure!(
        access.count_ones() == 1,
        ERR_AMODE,
        "give just one of MPI_MODE_RDONLY, MPI_MODE_RDWR and MPI_MODE_WRONLY"
    );
    let creates_unwritten = has(MODE_RDONLY) && has(MODE_CREATE | MODE_EXCL);
    ensure!(!creates_unwritten, ERR_AMODE, "a file that is only read cannot be created");
    let goes_both_ways = has(MODE_RDWR) && has(MODE_SEQUENTIAL);
    ensure!(!goes_both_ways, ERR_AMODE, "a sequential file is either read or written");
    Ok(Mode {
        reads: !has(MODE_WRONLY),
        writes: !has(MODE_RDONLY),
        creates: has(MODE_CREATE),
        must_be_new: has(MODE_EXCL),
        truncates: false,
    })
}

impl File {
    /// A collective. A hint whose value makes no sense is ignored, as the standard allows.
    fn take_hints(&self, given: &Info) -> Result {
        let mut hints = *lock(&self.hints);
        let value = |key: &str| {
            let (_, value) = given.iter().find(|it| it.0 == key.as_bytes())?;
            str::from_utf8(value.trim_ascii()).ok()
        };
        for (hint, key) in hints.iter_mut().zip(HINTS) {
            *hint = value(key).and_then(|it| it.parse().ok()).unwrap_or(*hint);
        }
        *lock(&self.hints) = hints;
        let word = value(SIEVING_HINT).unwrap_or_default();
        let sieving = SIEVING.into_iter().find(|it| it.0.eq_ignore_ascii_case(word));
        Ok(self.raw.set_hints(hints, sieving.map_or(Sieving::Unchanged, |it| it.1))?)
    }

    /// A collective, which fails on every rank if `own` has on any.
    fn agree<T>(&self, own: Result<T>) -> Result<T> {
        let agreed = self.raw.poll_objections(own.as_ref().err().map(|it| &*it.0.text));
        own.and_then(|it| Ok(agreed.map(|()| it)?))
    }

    fn check_writable(&self) -> Result {
        ensure!(self.amode & MODE_RDONLY == 0, ERR_READ_ONLY, "the file is open only for reading");
        Ok(())
    }

    fn check_not_sequential(&self) -> Result {
        ensure!(
            self.amode & MODE_SEQUENTIAL == 0,
            ERR_UNSUPPORTED_OPERATION,
            "a file opened with MPI_MODE_SEQUENTIAL is used only through its shared pointer"
        );
        Ok(())
    }

    /// Checks, on all ranks, a call that changes the file's size.
    fn new_size(&self, size: i64) -> Result<u64> {
        let size = u64::try_from(size).map_err(|_| fail!(ERR_ARG, "the size {size} is negative"));
        self.agree(self.check_writable().and(self.check_not_sequential()).and(size))
    }
}

pub fn file_open(
    comm: Handle,
    name: Ptr<u8>,
    amode: i32,
    info: Handle,
    new: Ptr<Handle>,
) -> Result {
    new.set(FILE_NULL)?;
    let ranks = comm::intra(comm)?.ranks.clone();
    let checked = name.text().and_then(|name| Ok((name, info::hints(info)?, mode_of(amode)?)));
    let (name, hints, mode) = checked.inspect_err(|_| RawFile::decline_to_open(&ranks))?;
    let raw = RawFile::open(&ranks, &path_of(&name), mode)?;
    raw.compare("opening a file", amode)?;
    let file = File {
        shared: SharedPointer::new(raw.ranks_in_turn(), mode.writes)?,
        raw,
        parent: comm.into(),
        name,
        amode,
        cursor: Cursor::new()?.into(),
        split: None.into(),
        hints: Mutex::default(),
        handler: lock(&DEFAULT_HANDLER).clone().into(),
    };
    file.take_hints(&hints)?;
    if amode & MODE_APPEND != 0 {
        let end = file.agree(file.raw.size().map_err(Error::from))?;
        lock(&file.cursor).position = end;
        file.shared.replace_together(file.raw.ranks_in_turn(), |_| Some(end))?;
    }
    FILES.publish(Arc::new(file), new)
}

pub fn file_close(place: Ptr<Handle>) -> Result {
    let handle = place.get()?;
    let file = FILES.free(place)?;
    let closed = file.raw.close(file.amode & MODE_DELETE_ON_CLOSE != 0);
    closed.map_err(|error| Error::from(error).for_handler(handle, lock(&file.handler).clone()))
}

pub fn file_delete(name: Ptr<u8>, info: Handle) -> Result {
    info::check_hints(info)?;
    Ok(RawFile::delete(&path_of(&name.text()?))?)
}

pub fn file_set_size(file: Handle, size: i64) -> Result {
    let file = FILES.get(file)?;
    Ok(file.raw.set_size(file.new_size(size)?)?)
}

pub fn file_preallocate(file: Handle, size: i64) -> Result {
    let file = FILES.get(file)?;
    Ok(file.raw.preallocate(file.new_size(size)?)?)
}

pub fn file_get_size(file: Handle, size: Ptr<i64>) -> Result {
    size.set(FILES.get(file)?.raw.size()? as i64)
}

pub fn file_sync(file: Handle) -> Result {
    Ok(FILES.get(file)?.raw.sync()?)
}

pub fn file_get_group(file: Handle, new: Ptr<Handle>) -> Result {
    group::publish(FILES.get(file)?.raw.group(), new)
}

pub fn file_get_amode(file: Handle, amode: Ptr<i32>) -> Result {
    amode.set(FILES.get(file)?.amode)
}

pub fn file_set_info(file: Handle, info: Handle) -> Result {
    let file = FILES.get(file)?;
    file.take_hints(&file.agree(info::hints(info))?)
}

pub fn file_get_info(file: Handle, hints_in_use: Ptr<Handle>) -> Result {
    let file = FILES.get(file)?;
    let values = HINTS.into_iter().zip(file.raw.aggregation());
    let mut hints: Info =
        values.map(|(key, value)| (key.into(), value.to_string().into())).collect();
    hints.push((SIEVING_HINT.into(), if file.raw.sieves() { "enable" } else { "disable" }.into()));
    hints.extend([(b"filename".into(), file.name.clone()), info::memory_kinds()]);
    hints.retain(|(_, value)| value.len() < MAX_INFO_VAL as usize);
    info::INFOS.publish(hints, hints_in_use)
}

pub fn file_set_atomicity(file: Handle, flag: i32) -> Result {
    Ok(FILES.get(file)?.raw.set_atomic(flag != 0)?)
}

pub fn file_get_atomicity(file: Handle, flag: Ptr<i32>) -> Result {
    flag.set(FILES.get(file)?.raw.is_atomic().into())
}
