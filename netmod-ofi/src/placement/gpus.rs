//! Finds a node's GPUs and the one that a rank will use, without starting a driver.
//!
//! Starting one would take time, fix the visible devices before the program has chosen them, and
//! leave a forked child without GPUs.

use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::machine::{Machine, Place, entries, numbered, place, text};

/// How one vendor's GPUs are told from other devices, and picked by users.
struct Vendor {
    id: &'static str,
    /// PCI classes. Those of the graphics in CPUs and in management controllers are left out.
    classes: &'static [&'static str],
    /// The variables that hide devices. Each numbers those that the one before it has left.
    masks: &'static [&'static str],
}

const VENDORS: [Vendor; 3] = [
    Vendor { id: "0x10de", classes: &["0x0300", "0x0302"], masks: &["CUDA_VISIBLE_DEVICES"] },
    Vendor {
        id: "0x1002",
        classes: &["0x0380", "0x1200"],
        masks: &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"],
    },
    Vendor { id: "0x8086", classes: &["0x0380"], masks: &["ZE_AFFINITY_MASK"] },
];

/// A GPU, or one tile of a card that has several.
pub(crate) struct Gpu {
    /// Its PCI address.
    pub address: String,
    pub tile: usize,
    pub(super) place: Place,
    masks: &'static [&'static str],
    uuid: Option<String>,
    /// Whether this process may open it. A job's cgroup hides the others from its driver.
    is_allowed: bool,
}

/// The GPUs of the first vendor that has any, in the order of their PCI addresses.
pub(super) fn list(machine: &Machine) -> Vec<Gpu> {
    let devices = entries(&machine.path("sys/bus/pci/devices"));
    let vendors: Vec<_> = devices.iter().map(|device| text(&device.join("vendor"))).collect();
    let of_vendor = |vendor: &Vendor| -> Vec<Gpu> {
        let is_gpu = |device: &&PathBuf| {
            let class = text(&device.join("class"));
            vendor.classes.iter().any(|it| class.starts_with(it))
        };
        let own = devices.iter().zip(&vendors).filter(|(_, id)| *id == vendor.id).map(|it| it.0);
        own.filter(is_gpu).flat_map(|device| tiles(machine, vendor, device)).collect()
    };
    VENDORS.iter().map(of_vendor).find(|gpus| !gpus.is_empty()).unwrap_or_default()
}

fn tiles(machine: &Machine, vendor: &Vendor, device: &Path) -> impl Iterator<Item = Gpu> + use<> {
    let address = device.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let facts = text(&machine.path(format!("proc/driver/nvidia/gpus/{address}/information")));
    let fact = |name| facts.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let drm = device.join("drm");
    let file = (fact("Device Minor:").map(|minor| format!("dev/nvidia{minor}")))
        .or_else(|| Some(format!("dev/dri/renderD{}", numbered(&drm, "renderD").first()?.0)));
    let is_allowed = file.is_some_and(|it| access(machine.path(it), Access::READ_OK).is_ok());
    // Intel's two kernel drivers list tiles in different places.
    let in_i915 = numbered(&drm, "card").first().map(|it| numbered(&it.1.join("gt"), "gt").len());
    let count = numbered(device, "tile").len().max(in_i915.unwrap_or(0)).max(1);
    let (uuid, masks) = (fact("GPU UUID:").map(str::to_owned), vendor.masks);
    let place = place(device).unwrap_or_default();
    (0..count).map(move |tile| Gpu {
        address: address.clone(),
        tile,
        place: place.clone(),
        masks,
        uuid: uuid.clone(),
        is_allowed,
    })
}

/// A node's ranks take the visible GPUs in turn, as `Device::for_rank` and most programs do.
pub(super) fn of_rank(machine: &Machine, gpus: &[Gpu], local_rank: usize) -> Option<usize> {
    let numbers_cards = machine.variable("ZE_FLAT_DEVICE_HIERARCHY") == Some("COMPOSITE");
    let mut visible: Vec<_> = (0..gpus.len())
        .filter(|&it| gpus[it].is_allowed && !(numbers_cards && gpus[it].tile > 0))
        .collect();
    for mask in gpus.first()?.masks.iter().filter_map(|name| machine.variable(name)) {
        let named = |entry: &str| match entry.split_once('.') {
            Some((card, tile)) => {
                let first =
                    visible.iter().filter(|&&it| gpus[it].tile == 0).nth(card.parse().ok()?);
                let tile = tile.parse().ok()?;
                first?
                    .checked_add(tile)
                    .filter(|&it| gpus.get(it).is_some_and(|it| it.tile == tile))
            }
            None if entry.starts_with("GPU-") => visible
                .iter()
                .copied()
                .find(|&it| gpus[it].uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry))),
            None => visible.get(entry.parse::<usize>().ok()?).copied(),
        };
        // The drivers stop at an entry that names no device.
        visible = mask.split(',').map(str::trim).map_while(named).collect();
    }
    visible.get(local_rank.checked_rem(visible.len())?).copied()
}
