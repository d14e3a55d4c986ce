//! The settings and the counters, for MPI's tools interface.
//!
//! This is internal to rankwire's crates, and may change in any release.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use rankwire_core::Stats;

use crate::settings::{Settings, TABLE};
use crate::{Communicator, Result};

/// The values that take the place of the environment's.
fn overridden() -> MutexGuard<'static, BTreeMap<&'static str, String>> {
    static VALUES: Mutex<BTreeMap<&str, String>> = Mutex::new(BTreeMap::new());
    VALUES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives the environment's variables with those values in place of their own.
pub(crate) fn with_overrides(
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Vec<(OsString, OsString)> {
    let values = overridden();
    let kept =
        variables.filter(|(name, _)| name.to_str().is_none_or(|it| !values.contains_key(it)));
    kept.chain(values.iter().map(|(name, value)| (name.into(), value.into()))).collect()
}

/// One row of the table of settings.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// That of its variable.
    pub name: &'static str,
    /// What it means.
    pub help: &'static str,
    default: &'static str,
}

impl Setting {
    /// In the table's order.
    pub fn all() -> impl ExactSizeIterator<Item = Self> {
        TABLE.iter().map(|it| Self { name: it.name, help: it.help, default: it.default })
    }

    /// As a user would type it.
    pub fn value(&self) -> String {
        let value = overridden().get(self.name).cloned().or_else(|| std::env::var(self.name).ok());
        value.filter(|it| !it.trim().is_empty()).unwrap_or_else(|| self.default.into())
    }

    /// Checks a value, and gives it to the ranks that this process starts from now on.
    pub fn set(&self, value: &str) -> Result<()> {
        Settings::parse([(self.name.into(), value.into())])?;
        overridden().insert(self.name, value.into());
        Ok(())
    }
}

/// What this rank has moved so far, on all of its communicators.
pub fn stats(ranks: &Communicator) -> Stats {
    let mut stats = Stats::default();
    ranks.membership.workers.iter().for_each(|it| stats.add(it.enter().worker.engine.stats()));
    stats
}
