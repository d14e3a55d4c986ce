//! Made-up sysfs trees of the node designs that people have.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;

const NVIDIA: [&str; 2] = ["0x10de", "0x030200"];
const AMD: [&str; 2] = ["0x1002", "0x038000"];
const INTEL: [&str; 2] = ["0x8086", "0x038000"];
const CORES: u32 = 16;

struct Node {
    root: TempDir,
    devices: usize,
    gpus: usize,
    nics: Vec<String>,
}

impl Node {
    /// Each NUMA node has [`CORES`] cores, whose second threads are numbered after all the first.
    fn new(sockets: u32, nodes_each: u32) -> Self {
        let node = Self { root: TempDir::new().unwrap(), devices: 0, gpus: 0, nics: Vec::new() };
        let all = sockets * nodes_each;
        for from in 0..all {
            let distance = |to| match (to == from, to / nodes_each == from / nodes_each) {
                (true, _) => "10",
                (false, true) => "12",
                (false, false) => "32",
            };
            let folder = format!("sys/devices/system/node/node{from}");
            let cpus =
                [from, all + from].map(|it| format!("{}-{}", it * CORES, (it + 1) * CORES - 1));
            node.write(&format!("{folder}/cpulist"), &cpus.join(","));
            let distances: Vec<_> = (0..all).map(distance).collect();
            node.write(&format!("{folder}/distance"), &distances.join(" "));
        }
        node
    }

    fn parent_made(&self, path: &str) -> PathBuf {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.parent_made(path), format!("{text}\n")).unwrap();
    }

    fn link(&self, path: &str, to: &str) {
        symlink(self.root.path().join(to), self.parent_made(path)).unwrap();
    }

    /// Adds a device below a switch, or with none at a root port of its own. Gives its address.
    fn device(&mut self, [vendor, class]: [&str; 2], numa: i32, switch: Option<u32>) -> String {
        self.devices += 1;
        let (number, bus) = (self.devices, numa.max(0));
        let above = match switch {
            Some(it) => {
                format!("0000:{bus:02x}:{it:02x}.1/0001:{it:02x}:00.0/0002:{number:02x}:00.0")
            }
            None => format!("0000:{bus:02x}:{number:02x}.2"),
        };
        let address = format!("0003:{number:02x}:00.0");
        let folder = format!("sys/devices/pci0000:{bus:02x}/{above}/{address}");
        for (file, text) in [("vendor", vendor), ("class", class), ("numa_node", &numa.to_string())]
        {
            self.write(&format!("{folder}/{file}"), text);
        }
        self.link(&format!("sys/bus/pci/devices/{address}"), &folder);
        address
    }

    fn gpu(&mut self, kind: [&str; 2], numa: i32, switch: Option<u32>) {
        let (address, number) = (self.device(kind, numa, switch), self.gpus);
        self.gpus += 1;
        if kind == NVIDIA {
            let facts = format!("GPU UUID: \t GPU-{number}abc-def\nDevice Minor: \t {number}");
            self.write(&format!("proc/driver/nvidia/gpus/{address}/information"), &facts);
            return self.write(&format!("dev/nvidia{number}"), "");
        }
        let drm = format!("sys/bus/pci/devices/{address}/drm");
        self.write(&format!("{drm}/renderD{}", 128 + number), "");
        self.write(&format!("dev/dri/renderD{}", 128 + number), "");
        for tile in 0..if kind == INTEL { 2 } else { 0 } {
            self.write(&format!("{drm}/card{number}/gt/gt{tile}"), "");
        }
    }

    fn nic(&mut self, class: &str, numa: i32, switch: Option<u32>) {
        let address = self.device(["0x15b3", "0x020700"], numa, switch);
        let name = format!("nic{}", self.nics.len());
        self.link(
            &format!("sys/class/{class}/{name}/device"),
            &format!("sys/bus/pci/devices/{address}"),
        );
        self.nics.push(name);
    }

    fn machine(&self, variables: &[(&str, &str)]) -> Machine {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Machine::at(self.root.path().into(), variables.collect())
    }

    fn share(&self, variables: &[(&str, &str)], seat: Seat) -> Vec<usize> {
        let machine = self.machine(variables);
        let nics: Vec<_> = self.nics.iter().map(|name| machine.nic(name, None)).collect();
        share_of_rank(&machine, &nics, seat).0.own
    }

    /// The NICs of ranks that run on these CPUs, with no variables set.
    fn shares(&self, ranks: &[[u32; 2]]) -> Vec<Vec<usize>> {
        let seat = |local_rank| Seat { ranks, local_rank, nics_per_rank: None };
        (0..ranks.len()).map(|rank| self.share(&[], seat(rank))).collect()
    }

    /// The NICs of a lone rank on the first core.
    fn masked(&self, variables: &[(&str, &str)]) -> Vec<usize> {
        self.share(variables, Seat { ranks: &[[0, 0]], local_rank: 0, nics_per_rank: None })
    }
}

/// Two GPUs and two NICs below each of four switches, and a NIC for storage at each socket.
fn dgx_a100() -> Node {
    let mut node = Node::new(2, 4);
    for (switch, numa) in (0..).zip([3, 1, 7, 5]) {
        for _ in 0..2 {
            node.gpu(NVIDIA, numa, Some(switch));
            node.nic("infiniband", numa, Some(switch));
        }
    }
    node.nic("infiniband", 3, None);
    node.nic("infiniband", 7, None);
    node
}

/// One socket, with a GPU and a NIC at each NUMA node. The GPUs are numbered against the nodes.
fn perlmutter() -> Node {
    let mut node = Node::new(1, 4);
    (0..4).rev().for_each(|numa| node.gpu(NVIDIA, numa, None));
    (0..4).for_each(|numa| node.nic("cxi", numa, None));
    node
}

fn two_sockets(nics: &[i32]) -> Node {
    let mut node = Node::new(2, 1);
    nics.iter().for_each(|&numa| node.nic("infiniband", numa, None));
    node
}

#[test]
fn on_a_dgx_each_gpu_gets_a_nic_of_its_own_switch() {
    assert_eq!(dgx_a100().shares(&[[0, 255]; 8]).concat(), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_mask_picks_the_gpu_by_number_or_by_uuid() {
    let node = dgx_a100();
    for mask in ["5", " 5, 2", "GPU-5abc", "5,-1,2"] {
        assert_eq!(node.masked(&[("CUDA_VISIBLE_DEVICES", mask)]), [5], "{mask}");
    }
}

#[test]
fn a_mask_numbers_only_the_gpus_that_the_job_may_open() {
    let node = dgx_a100();
    (0..6)
        .for_each(|it| fs::remove_file(node.root.path().join(format!("dev/nvidia{it}"))).unwrap());
    assert_eq!(node.masked(&[("CUDA_VISIBLE_DEVICES", "1")]), [7]);
}

#[test]
fn the_gpu_counts_before_the_cores_unless_none_is_visible() {
    let node = perlmutter();
    assert_eq!(node.shares(&[0, 16, 32, 48].map(|cpu| [cpu, cpu])).concat(), [3, 2, 1, 0]);
    for mask in ["", "-1", "9", "MIG-1234", "0.7", "0.99999999999999999999"] {
        assert_eq!(node.masked(&[("CUDA_VISIBLE_DEVICES", mask)]), [0], "{mask}");
    }
}

#[test]
fn on_frontier_the_two_halves_of_a_card_share_its_nic() {
    let mut node = Node::new(1, 4);
    for (card, numa) in (0..).zip([3, 1, 0, 2]) {
        node.gpu(AMD, numa, None);
        node.gpu(AMD, numa, Some(card));
        node.nic("cxi", numa, Some(card));
    }
    assert_eq!(node.shares(&[[0, 127]; 8]).concat(), [0, 0, 1, 1, 2, 2, 3, 3]);
    let masks = [("ROCR_VISIBLE_DEVICES", "4,6"), ("HIP_VISIBLE_DEVICES", "1")];
    assert_eq!(node.masked(&masks), [3]);
}

#[test]
fn on_aurora_twelve_tiles_spread_over_the_eight_nics_of_their_sockets() {
    let mut node = Node::new(2, 1);
    for socket in [0, 1] {
        (0..3).for_each(|_| node.gpu(INTEL, socket, None));
        (0..4).for_each(|_| node.nic("cxi", socket, Some(0)));
    }
    assert_eq!(node.shares(&[[0, 63]; 12]).concat(), [0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 4, 5]);
    assert_eq!(node.masked(&[("ZE_AFFINITY_MASK", "7")]), [5]);
    for (mask, nic) in [("3.1", 5), ("4", 6)] {
        let variables = [("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE"), ("ZE_AFFINITY_MASK", mask)];
        assert_eq!(node.masked(&variables), [nic]);
    }
}

#[test]
fn on_a_p5_instance_each_gpu_gets_the_four_nics_of_its_switch() {
    let mut node = Node::new(2, 1);
    for switch in 0..8 {
        (0..4).for_each(|_| node.nic("infiniband", switch / 4, Some(switch as u32)));
        node.gpu(NVIDIA, switch / 4, Some(switch as u32));
    }
    let shares = node.shares(&[[0, 63]; 9]);
    assert_eq!(shares[..8].concat(), (0..32).collect::<Vec<_>>());
    assert_eq!(shares[8], [1, 2, 3, 0], "a second rank on the first GPU");
}

#[test]
fn ranks_without_gpus_share_the_nics_of_their_socket_however_they_are_bound() {
    let node = two_sockets(&[0, 0, 1, 1]);
    let on_cores = |cores: [u32; 8]| node.shares(&cores.map(|it| [it, it + 2 * CORES])).concat();
    assert_eq!(on_cores([0, 4, 8, 12, 16, 20, 24, 28]), [0, 1, 0, 1, 2, 3, 2, 3]);
    assert_eq!(on_cores([0, 16, 1, 17, 2, 18, 3, 19]), [0, 2, 1, 3, 0, 2, 1, 3]);
    assert_eq!(node.shares(&[[0, 63]; 8]).concat(), [0, 1, 2, 3, 0, 1, 2, 3]);
}

#[test]
fn a_rank_takes_idle_nics_only_if_they_are_as_near_or_it_is_told_to() {
    let node = two_sockets(&[1, 0, 0, 1]);
    assert_eq!(node.shares(&[[0, 15]]), [[1, 2]]);
    assert_eq!(node.shares(&[[0, 63]]), [[0, 1, 2, 3]]);
    for (count, nics) in [(1, &[1][..]), (3, &[1, 2, 0]), (8, &[1, 2, 0, 3])] {
        let seat = Seat { ranks: &[[0, 15]], local_rank: 0, nics_per_rank: Some(count) };
        assert_eq!(node.share(&[], seat), nics);
    }
}

#[test]
fn nics_are_taken_in_turn_where_sysfs_says_nothing() {
    let mut hidden = Node::new(0, 0);
    hidden.nics = vec!["a".into(), "b".into()];
    for node in [hidden, two_sockets(&[-1, -1])] {
        assert_eq!(node.shares(&[[0, 0], [1, 1], [16, 16]]).concat(), [0, 1, 0]);
    }
}

#[test]
fn only_an_active_port_that_is_not_ethernet_counts_as_a_fast_network() {
    let node = two_sockets(&[0]);
    let with = |state, layer| {
        node.write("sys/class/infiniband/nic0/ports/1/state", state);
        node.write("sys/class/infiniband/nic0/ports/1/link_layer", layer);
        node.machine(&[]).active_fabric()
    };
    assert_eq!(with("1: DOWN", "InfiniBand"), None);
    assert_eq!(with("4: ACTIVE", "Ethernet"), None);
    assert_eq!(with("4: ACTIVE", "InfiniBand"), Some(("nic0".into(), "verbs")));
    assert_eq!(perlmutter().machine(&[]).active_fabric(), Some(("nic0".into(), "cxi")));
}
