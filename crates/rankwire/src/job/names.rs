//! Publishes the names of ports: in a folder if the settings name one, or else with the launcher.
//! A process that was started alone keeps its own.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind as IoKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, fs};

use rankwire_pmi::Client;

use super::launcher::{Launcher, error_of};
use crate::{Communicator, Error, Result};

#[derive(Default)]
pub(super) struct Names {
    /// What this rank has published.
    own: Mutex<BTreeMap<Vec<u8>, Vec<u8>>>,
}

enum Service<'a> {
    Folder(&'a Path),
    Launcher(&'a Client),
    Own,
}

impl Names {
    fn own(&self) -> MutexGuard<'_, BTreeMap<Vec<u8>, Vec<u8>>> {
        self.own.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes this rank's names out of the folder, since their ports close with it.
    pub fn withdraw_all(&self, folder: &Path) {
        for (name, port) in std::mem::take(&mut *self.own()) {
            let file = file_of(folder, &name);
            if fs::read(&file).is_ok_and(|held| held == port) {
                let _ = fs::remove_file(file);
            }
        }
    }
}

/// Any name becomes one plain file of the folder.
fn file_of(folder: &Path, name: &[u8]) -> PathBuf {
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02x}"),
    };
    folder.join(name.iter().map(spell).collect::<String>() + ".port")
}

/// The file appears whole or not at all, and only its owner can read the secret in it.
fn create(file: &Path, port: &[u8]) -> io::Result<()> {
    let draft = file.with_file_name(format!(".{:x}", u128::from_ne_bytes(netmod_tcp::random()?)));
    let mut opened = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = opened.write_all(port).and_then(|()| opened.sync_all());
    linked.and_then(|()| fs::hard_link(&draft, file)).and(fs::remove_file(&draft))
}

/// `None` for the one failure that is an answer.
fn unless<T>(answer: IoKind, file: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == answer => Ok(None),
        outcome => outcome.map(Some).map_err(|it| Error::of_file("use the name in", file, &it)),
    }
}

#[doc(hidden)]
impl Communicator {
    /// False if the name is in use.
    pub fn publish_name(&self, name: &[u8], port: &[u8]) -> Result<bool> {
        self.with_names("publish", |service| {
            let mut own = self.membership.names.own();
            let is_new = match service {
                Service::Folder(folder) => {
                    let file = file_of(folder, name);
                    unless(IoKind::AlreadyExists, &file, create(&file, port))?.is_some()
                }
                Service::Launcher(client) => client.publish_name(name, port).map_err(error_of)?,
                Service::Own => !own.contains_key(name),
            };
            own.extend(is_new.then(|| (name.to_vec(), port.to_vec())));
            Ok(is_new)
        })
    }

    /// The port that is published under a name, if one is.
    pub fn lookup_name(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        self.with_names("look up", |service| match service {
            Service::Folder(folder) => {
                let file = file_of(folder, name);
                unless(IoKind::NotFound, &file, fs::read(&file))
            }
            Service::Launcher(client) => client.lookup_name(name).map_err(error_of),
            Service::Own => Ok(self.membership.names.own().get(name).cloned()),
        })
    }

    /// False unless that port is published under the name.
    pub fn unpublish_name(&self, name: &[u8], port: &[u8]) -> Result<bool> {
        if self.lookup_name(name)?.as_deref() != Some(port) {
            return Ok(false);
        }
        self.membership.names.own().remove(name);
        self.with_names("unpublish", |service| match service {
            Service::Folder(folder) => {
                let file = file_of(folder, name);
                Ok(unless(IoKind::NotFound, &file, fs::remove_file(&file))?.is_some())
            }
            Service::Launcher(client) => client.unpublish_name(name).map_err(error_of),
            Service::Own => Ok(true),
        })
    }

    fn with_names<T>(
        &self,
        action: impl fmt::Display,
        visit: impl FnOnce(Service) -> Result<T>,
    ) -> Result<T> {
        let outcome = match &self.membership.wiring.settings.names {
            Some(folder) => visit(Service::Folder(folder)),
            None => match &*self.membership.launcher()? {
                Some(Launcher::Pmi(client)) => visit(Service::Launcher(client)),
                _ => visit(Service::Own),
            },
        };
        outcome.map_err(|error| error.during(format_args!("{action} a name (see RANKWIRE_NAMES)")))
    }
}
