//! Finds a host's GPUs and the CPUs near each, without loading a driver, and deals them to ranks.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::topology::{numbered, read_list};

/// Where Intel's integrated GPU always is.
const INTEGRATED: &str = "0000:00:02.0";

/// One entry of a list of devices.
#[derive(Clone, Debug, Default)]
struct Gpu {
    /// How a variable such as `CUDA_VISIBLE_DEVICES` names it.
    name: String,
    /// Its other name there, if it has one.
    uuid: Option<String>,
    /// Its folder in sysfs, if that is known.
    device: Option<PathBuf>,
}

/// For each kind of GPU on this host, the variable that limits what a process sees, and the devices.
#[derive(Default)]
pub struct Gpus(Vec<(&'static str, Vec<Gpu>)>);

impl Gpus {
    /// The GPUs under `root` that ranks would see, whose variables `lookup` gives.
    pub fn find(root: &Path, lookup: impl Fn(&str) -> Option<String>) -> Gpus {
        let visible = |variable, all: Vec<Gpu>| match lookup(variable) {
            Some(list) => (variable, select(&list, &all)),
            None => (variable, renumbered(all)),
        };
        let (nvidia, amd) = (nvidia(root), visible("ROCR_VISIBLE_DEVICES", amd(root)));
        // HIP reads its own variable, else CUDA's, and either counts within what ROCr shows.
        let hip = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
            .into_iter()
            .find(|it| lookup(it).is_some());
        let mut kinds = match hip.filter(|_| nvidia.is_empty() && !amd.1.is_empty()) {
            Some(variable) => vec![visible(variable, amd.1)],
            None => vec![visible("CUDA_VISIBLE_DEVICES", nvidia), amd],
        };
        let hierarchy = lookup("ZE_FLAT_DEVICE_HIERARCHY").unwrap_or_default();
        let counts_tiles = !hierarchy.eq_ignore_ascii_case("composite")
            && !lookup("ZE_AFFINITY_MASK").is_some_and(|mask| mask.contains('.'));
        kinds.push(visible("ZE_AFFINITY_MASK", intel(root, counts_tiles)));
        kinds.retain(|(_, devices)| !devices.is_empty());
        Gpus(kinds)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The variables that give a rank `each` GPUs. Ranks share them in rotation if there are too few.
    pub fn variables(&self, local_rank: usize, each: usize) -> Vec<(&'static str, String)> {
        let list = |devices: &[Gpu]| {
            let own = devices.iter().cycle().skip(local_rank * each % devices.len());
            own.take(each.min(devices.len())).map(|gpu| &*gpu.name).collect::<Vec<_>>().join(",")
        };
        self.0.iter().map(|(variable, devices)| (*variable, list(devices))).collect()
    }

    /// The CPUs on the NUMA node of the first of those GPUs.
    pub fn cpus_near(&self, local_rank: usize, each: usize) -> Option<Vec<usize>> {
        let (_, devices) = self.0.first()?;
        read_list(
            &devices[local_rank * each % devices.len()].device.as_ref()?.join("local_cpulist"),
        )
    }
}

fn renumbered(gpus: Vec<Gpu>) -> Vec<Gpu> {
    gpus.into_iter()
        .enumerate()
        .map(|(index, gpu)| Gpu { name: index.to_string(), ..gpu })
        .collect()
}

/// The devices that `list` names. One that is not found among `all` is taken on trust.
fn select(list: &str, all: &[Gpu]) -> Vec<Gpu> {
    let find = |name: &str| {
        // Level Zero's `1.0` is a tile of card 1.
        let by_index = name.split('.').next()?.parse().ok().and_then(|index: usize| all.get(index));
        by_index.or_else(|| {
            all.iter().find(|it| it.uuid.as_ref().is_some_and(|id| id.starts_with(name)))
        })
    };
    // CUDA stops at an entry that names no device.
    let names =
        list.split(',').map(str::trim).take_while(|it| !it.is_empty() && !it.starts_with('-'));
    names.map(|name| Gpu { name: name.into(), ..find(name).cloned().unwrap_or_default() }).collect()
}

/// A container or a scheduler's cgroup hides a GPU by its device file, and drivers do not count it.
fn is_usable(device_file: &Path) -> bool {
    rustix::fs::access(device_file, Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// What follows `key` on the line of `text` that starts with it.
fn property<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim()))
}

/// In the order of their PCI addresses, which is CUDA's for GPUs of one model.
fn nvidia(root: &Path) -> Vec<Gpu> {
    let entries =
        fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten().flatten();
    let read = |entry: fs::DirEntry| {
        Some((entry.file_name(), fs::read_to_string(entry.path().join("information")).ok()?))
    };
    let described: Vec<_> = entries.filter_map(read).collect();
    let gpu = |minor: usize| {
        let minor = minor.to_string();
        let found =
            described.iter().find(|(_, text)| property(text, "Device Minor:") == Some(&minor));
        Gpu {
            name: String::new(),
            uuid: found.and_then(|(_, text)| property(text, "GPU UUID:")).map(str::to_owned),
            device: found.map(|(address, _)| root.join("sys/bus/pci/devices").join(address)),
        }
    };
    let minors = numbered(&root.join("dev"), "nvidia").into_iter();
    let usable = minors.filter(|minor| is_usable(&root.join(format!("dev/nvidia{minor}"))));
    let mut gpus: Vec<_> = usable.map(gpu).collect();
    gpus.sort_by(|a, b| a.device.cmp(&b.device));
    gpus
}

/// The sysfs folder of the device behind a render node that we may open.
fn render_device(root: &Path, minor: usize) -> Option<PathBuf> {
    let device = root.join(format!("sys/class/drm/renderD{minor}/device")).canonicalize().ok();
    device.filter(|_| is_usable(&root.join(format!("dev/dri/renderD{minor}"))))
}

/// In the order of the kernel's compute topology, which is ROCr's.
fn amd(root: &Path) -> Vec<Gpu> {
    let nodes = root.join("sys/class/kfd/kfd/topology/nodes");
    let gpu = |node| {
        let text = fs::read_to_string(nodes.join(format!("{node}/properties"))).ok()?;
        property(&text, "simd_count ").filter(|&count| count != "0")?;
        let device = render_device(root, property(&text, "drm_render_minor ")?.parse().ok()?)?;
        Some(Gpu { device: Some(device), ..Gpu::default() })
    };
    numbered(&nodes, "").into_iter().filter_map(gpu).collect()
}

/// In the order of their PCI addresses, and the integrated one only if it is alone. Unless told
/// otherwise, Level Zero takes each tile of a card for a device.
fn intel(root: &Path, counts_tiles: bool) -> Vec<Gpu> {
    let is_intels = |device: &PathBuf| {
        fs::read_to_string(device.join("vendor")).is_ok_and(|vendor| vendor.trim() == "0x8086")
    };
    let minors = numbered(&root.join("sys/class/drm"), "renderD").into_iter();
    let mut cards: Vec<_> =
        minors.filter_map(|it| render_device(root, it)).filter(is_intels).collect();
    cards.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
    if cards.len() > 1 {
        cards.retain(|card| !card.ends_with(INTEGRATED));
    }
    let devices = |card: PathBuf| {
        // The second GT of an integrated GPU is its media engine.
        let count = if counts_tiles && !card.ends_with(INTEGRATED) { tiles(&card) } else { 1 };
        std::iter::repeat_n(Gpu { device: Some(card), ..Gpu::default() }, count)
    };
    cards.into_iter().flat_map(devices).collect()
}

/// The xe driver has a folder for each tile, and i915 one for each tile's GT.
fn tiles(card: &Path) -> usize {
    let drm = card.join("drm");
    let count_gts = |node: &usize| numbered(&drm.join(format!("card{node}/gt")), "gt").len();
    let gts = numbered(&drm, "card").first().map_or(0, count_gts);
    numbered(card, "tile").len().max(gts).max(1)
}

#[cfg(test)]
mod tests {
    use super::super::made_up_host::MadeUpHost;
    use super::*;

    /// For each of the first ranks, its variables and its GPU's first CPU.
    fn deal(host: &MadeUpHost, variables: &[(&str, &str)], ranks: usize) -> String {
        let lookup = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        let gpus = Gpus::find(host.root(), lookup);
        let spell = |rank| {
            let [(variable, value)] = &gpus.variables(rank, 1)[..] else { panic!("one kind") };
            format!("{}{value}@{}", &variable[..1], gpus.cpus_near(rank, 1).unwrap()[0])
        };
        (0..ranks).map(spell).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn nvidias_gpus_go_by_pci_address_index_or_uuid() {
        let host = MadeUpHost::new(1, 4, 2).with_nvidia(&[3, 2, 1, 0]);
        assert_eq!(deal(&host, &[], 5), "C0@6 C1@4 C2@2 C3@0 C0@6");
        assert_eq!(
            deal(&host, &[("CUDA_VISIBLE_DEVICES", "2,GPU-1a,-1,0")], 3),
            "C2@2 CGPU-1a@4 C2@2"
        );
        let pairs = Gpus::find(host.root(), |_| None);
        assert_eq!(pairs.variables(1, 2), [("CUDA_VISIBLE_DEVICES", "2,3".to_owned())]);
        fs::remove_file(host.root().join("dev/nvidia19")).unwrap();
        assert_eq!(deal(&host, &[], 4), "C0@4 C1@2 C2@0 C0@4");
    }

    #[test]
    fn amds_gpus_are_dealt_through_the_innermost_variable() {
        let host = MadeUpHost::new(1, 4, 2).with_amd(&[3, 3, 1, 1, 0, 0, 2, 2]);
        assert_eq!(deal(&host, &[], 8), "R0@6 R1@6 R2@2 R3@2 R4@0 R5@0 R6@4 R7@4");
        let outer = ("ROCR_VISIBLE_DEVICES", "2,6");
        assert_eq!(deal(&host, &[outer], 2), "R2@2 R6@4");
        assert_eq!(deal(&host, &[outer, ("CUDA_VISIBLE_DEVICES", "0,1")], 2), "C0@2 C1@4");
        assert_eq!(deal(&host, &[outer, ("HIP_VISIBLE_DEVICES", "1")], 2), "H1@4 H1@4");
    }

    #[test]
    fn every_tile_of_intels_cards_gets_a_rank() {
        for tile in ["tile", "drm/card1/gt/gt"] {
            let host = MadeUpHost::new(2, 1, 4).with_intel(&[0, 1], tile);
            assert_eq!(deal(&host, &[], 5), "Z0@0 Z1@0 Z2@4 Z3@4 Z0@0");
            assert_eq!(deal(&host, &[("ZE_AFFINITY_MASK", "1,2")], 2), "Z1@0 Z2@4");
            assert_eq!(deal(&host, &[("ZE_AFFINITY_MASK", "0.1,1.0")], 2), "Z0.1@0 Z1.0@4");
            assert_eq!(
                deal(&host, &[("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")], 3),
                "Z0@0 Z1@4 Z0@0"
            );
        }
    }

    #[test]
    fn an_integrated_gpu_counts_once_and_only_if_it_is_alone() {
        let host = MadeUpHost::new(1, 2, 2);
        let files = [
            ("vendor", "0x8086"),
            ("local_cpulist", "0-7"),
            ("drm/card0/gt/gt0/id", ""),
            ("drm/card0/gt/gt1/id", ""),
        ];
        files.into_iter().for_each(|(file, text)| {
            host.write(&format!("sys/bus/pci/devices/{INTEGRATED}/{file}"), text)
        });
        host.add_render_node(INTEGRATED, 128);
        assert_eq!(deal(&host, &[], 2), "Z0@0 Z0@0");
        assert_eq!(deal(&host.with_intel(&[1], "tile"), &[], 3), "Z0@2 Z1@2 Z0@2");
    }
}
