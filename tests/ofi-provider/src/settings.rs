//! Reads the `FI_STRICT_*` variables.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::memory::Kind;
use crate::{require, violation};

pub const HMEM: &str = "FI_STRICT_HMEM";
pub const REFUSE: &str = "FI_STRICT_REFUSE";
pub const MAX_REGIONS: &str = "FI_STRICT_MAX_REGIONS";
pub const MAX_DEVICE_REGIONS: &str = "FI_STRICT_MAX_DEVICE_REGIONS";
pub const MAX_DEVICE_BYTES: &str = "FI_STRICT_MAX_DEVICE_BYTES";
pub const NICS: &str = "FI_STRICT_NICS";
pub const LIKE_EFA: &str = "FI_STRICT_LIKE_EFA";
pub const LOSES: &str = "FI_STRICT_LOSES";
pub const QUEUE: &str = "FI_STRICT_QUEUE";
pub const SEED: &str = "FI_STRICT_SEED";
pub const REPORT: &str = "FI_STRICT_REPORT";

pub const INJECT_SIZE: usize = 128;

/// libfabric reads this once, as it loads its providers, and rxm sizes its queues by it.
pub static UNIVERSE: LazyLock<u64> = LazyLock::new(|| number("FI_UNIVERSE_SIZE", 1024));

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Sound,
    Down,
    Slow,
    /// It is listed but cannot be opened, as a Slingshot NIC outside a job step.
    Locked,
}

#[derive(Clone)]
pub struct Nic {
    pub name: String,
    pub condition: Condition,
}

#[derive(Clone)]
pub struct Settings {
    pub nics: Vec<Nic>,
    pub is_like_efa: bool,
    /// Whether host memory needs a region.
    pub mr_local: bool,
    pub max_device_bytes: u64,
    pub hmem: bool,
    pub refused: Vec<Kind>,
    pub max_regions: u64,
    pub max_device_regions: u64,
    pub loses: u64,
    pub send_queue: usize,
    pub receive_queue: usize,
    pub seed: u64,
    pub report: Option<PathBuf>,
}

impl Settings {
    pub fn from_environment() -> Self {
        let queue = number(QUEUE, 8) as usize;
        require!(queue > 0, "{QUEUE} must be at least 1");
        let refused = std::env::var(REFUSE).unwrap_or_default();
        let nics = std::env::var(NICS).unwrap_or_else(|_| crate::NAME.into());
        Self {
            nics: nics.split(',').map(nic).collect(),
            is_like_efa: number(LIKE_EFA, 0) != 0,
            mr_local: true,
            max_device_bytes: number(MAX_DEVICE_BYTES, u64::MAX),
            hmem: number(HMEM, 1) != 0,
            refused: refused.split_terminator(',').map(kind).collect(),
            max_regions: number(MAX_REGIONS, u64::MAX),
            max_device_regions: number(MAX_DEVICE_REGIONS, u64::MAX),
            loses: number(LOSES, 0),
            send_queue: queue,
            receive_queue: queue.saturating_mul(4),
            seed: number(SEED, 1),
            report: std::env::var_os(REPORT).map(PathBuf::from),
        }
    }
}

fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| violation(format!("{variable}={text} is not a number")))
    })
}

fn nic(text: &str) -> Nic {
    let (name, condition) = text.split_once(':').unwrap_or((text, ""));
    let condition = match condition {
        "" => Condition::Sound,
        "down" => Condition::Down,
        "slow" => Condition::Slow,
        "locked" => Condition::Locked,
        _ => violation(format!("{NICS} has `{text}`; choose from down, slow and locked")),
    };
    Nic { name: name.into(), condition }
}

fn kind(name: &str) -> Kind {
    Kind::ALL.into_iter().find(|kind| kind.name() == name).unwrap_or_else(|| {
        violation(format!("{REFUSE} has `{name}`; choose from {:?}", Kind::ALL.map(Kind::name)))
    })
}
