//! What this machine offers, for the `rankwire` program. It is no part of the stable interface.
#![allow(missing_docs)]

use gpu_attr::Backend;
pub use netmod_ofi::Provider;
use rankwire_core::{Fault, Limits, Path, Route, Transport, WIRE_VERSION, plan};

use crate::Result;
use crate::settings::{Settings, TABLE};

pub struct Info {
    pub wire: u32,
    pub gpus: Vec<Gpus>,
    pub libfabric: Option<String>,
    /// In the order in which they are tried.
    pub providers: Vec<Provider>,
    /// Those of a rank that is alone on the node, and placed as this process is.
    pub nics: Vec<String>,
    /// Each GPU of the node by its PCI address, with the NICs of a rank that uses it.
    pub nics_of_gpus: Vec<(String, Vec<String>)>,
    pub settings: Vec<Setting>,
    pub routes: Vec<Routes>,
    /// What is missing or mistyped.
    pub notes: Vec<String>,
}

pub struct Gpus {
    pub backend: Backend,
    pub names: Vec<String>,
}

pub struct Setting {
    pub name: &'static str,
    pub value: Option<String>,
    pub default: &'static str,
    pub help: &'static str,
}

pub struct Routes {
    pub transport: String,
    pub rows: Vec<Row>,
}

/// The plan for a range of sizes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub memory: &'static str,
    pub from: usize,
    pub to: Option<usize>,
    pub route: Route,
    pub reason: &'static str,
    pub otherwise: Option<(Route, &'static str)>,
}

impl Info {
    /// Opens each transport for a job of one, and asks the planner about it.
    pub fn gather() -> Result<Self> {
        let settings = Settings::from_env()?;
        let found = gpu_mem::Device::list();
        let gpus = Backend::ALL.iter().map(|&backend| {
            let own = found.iter().filter(|gpu| gpu.backend == backend);
            Gpus { backend, names: own.map(|gpu| gpu.name.clone()).collect() }
        });
        let mut info = Self {
            wire: WIRE_VERSION,
            gpus: gpus.collect(),
            libfabric: None,
            providers: Vec::new(),
            nics: Vec::new(),
            nics_of_gpus: Vec::new(),
            settings: TABLE.iter().map(Setting::of).collect(),
            routes: Vec::new(),
            notes: settings.unknown.clone(),
        };
        for outcome in [info.add_shm(&settings), info.add_ofi(&settings)] {
            info.notes.extend(outcome.err().map(|fault| fault.to_string()));
        }
        Ok(info)
    }

    fn add_shm(&mut self, settings: &Settings) -> Result<(), Fault> {
        let transport = netmod_shm::Endpoint::open(0, 1, &settings.shm)?.connect(&[None])?;
        let rows = rows(&transport.limits(), settings);
        self.routes.push(Routes { transport: "shared memory".into(), rows });
        Ok(())
    }

    fn add_ofi(&mut self, settings: &Settings) -> Result<(), Fault> {
        let description = netmod_ofi::describe(&settings.ofi)?;
        self.libfabric = Some(description.version);
        self.providers = description.providers?;
        self.nics_of_gpus = description.nics_of_gpus;
        // Over TCP this opens loopback, so that asking listens on no network.
        let config = netmod_ofi::Config { one_node: true, ..settings.ofi.clone() };
        let rails = netmod_ofi::Rails::open(0, 1, &config)?;
        self.nics = description.nics;
        self.notes.extend(rails.fallback().map(Into::into).or(description.fallback));
        let transport = format!("libfabric {}", rails.providers()[0].name);
        let rows = rows(&rails.connect(&[None])?.limits(), settings);
        self.routes.push(Routes { transport, rows });
        Ok(())
    }
}

impl Setting {
    fn of(setting: &crate::settings::Setting) -> Self {
        let value = std::env::var_os(setting.name).map(|it| it.to_string_lossy().into_owned());
        Self { name: setting.name, value, default: setting.default, help: setting.help }
    }
}

fn rows(limits: &Limits, settings: &Settings) -> Vec<Row> {
    let mut starts = [1, limits.inject + 1, limits.eager + 1, limits.offer_from.max(1)];
    starts.sort_unstable();
    let mut rows: Vec<Row> = Vec::new();
    for (memory, is_device) in [("host", false), ("GPU", true)] {
        for from in starts {
            let plan = plan(from, is_device, limits, settings.ofi.hmem);
            let is_allowed =
                if is_device { settings.shm.ipc } else { settings.shm.cross_process_copy };
            let words = |path: Path| (path.route, path.reason.0);
            let first = plan.offer.filter(|_| is_allowed).map(Path::offered);
            let (route, reason) = words(first.unwrap_or(plan.path));
            let otherwise = first.map(|_| words(plan.path));
            let row = Row { memory, from, to: None, route, reason, otherwise };
            match rows.last_mut().filter(|last| last.memory == memory) {
                Some(last) if row == (Row { from, ..*last }) => continue,
                Some(last) => last.to = Some(from - 1),
                None => {}
            }
            rows.push(row);
        }
    }
    rows
}
