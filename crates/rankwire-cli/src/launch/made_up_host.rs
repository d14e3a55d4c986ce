//! Trees of /sys, /proc and /dev for hosts that the tests do not run on.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::topology::{Cpus, spell_list};

pub struct MadeUpHost {
    root: TempDir,
    cores_per_node: usize,
    cores: usize,
    gpus: usize,
}

impl MadeUpHost {
    /// Each core has two threads, which are numbered as on x86: all first ones, then all second.
    /// Each NUMA node has two level-3 caches.
    pub fn new(sockets: usize, nodes_per_socket: usize, cores_per_node: usize) -> MadeUpHost {
        let cores = sockets * nodes_per_socket * cores_per_node;
        let host = MadeUpHost { root: TempDir::new().unwrap(), cores_per_node, cores, gpus: 0 };
        for cpu in 0..2 * cores {
            let (core, folder) = (cpu % cores, format!("sys/devices/system/cpu/cpu{cpu}"));
            let socket = core / cores_per_node / nodes_per_socket;
            host.write(&format!("{folder}/topology/physical_package_id"), &socket.to_string());
            host.write(
                &format!("{folder}/topology/thread_siblings_list"),
                &host.cpus_with(core, 1),
            );
            let cache = host.cpus_with(core, cores_per_node / 2);
            host.write(&format!("{folder}/cache/index3/shared_cpu_list"), &cache);
        }
        for node in 0..sockets * nodes_per_socket {
            host.write(&format!("sys/devices/system/node/node{node}/cpulist"), &host.cpus_of(node));
        }
        host
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn cpus(&self) -> Cpus {
        Cpus::read(self.root(), 0..2 * self.cores)
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    /// The CPUs of the group of `size` cores that holds `core`.
    fn cpus_with(&self, core: usize, size: usize) -> String {
        let cores = core / size * size..(core / size + 1) * size;
        spell_list(cores.flat_map(|core| [core, core + self.cores]).collect())
    }

    pub fn cpus_of(&self, node: usize) -> String {
        self.cpus_with(node * self.cores_per_node, self.cores_per_node)
    }

    /// Adds the next PCI device, and returns its address and a number for its device file. Those
    /// numbers fall as addresses rise, since nothing may rely on their order.
    fn add_device(&mut self, vendor: &str, node: usize) -> (String, usize) {
        self.gpus += 1;
        let address = format!("0000:{:02x}:00.0", self.gpus * 16);
        self.write(&format!("sys/bus/pci/devices/{address}/vendor"), vendor);
        self.write(&format!("sys/bus/pci/devices/{address}/local_cpulist"), &self.cpus_of(node));
        (address, 20 - self.gpus)
    }

    pub fn add_render_node(&self, address: &str, minor: usize) {
        self.write(&format!("dev/dri/renderD{minor}"), "");
        let node = self.root().join(format!("sys/class/drm/renderD{minor}"));
        fs::create_dir_all(&node).unwrap();
        let device = self.root().join("sys/bus/pci/devices").join(address);
        std::os::unix::fs::symlink(device, node.join("device")).unwrap();
    }

    pub fn with_nvidia(mut self, nodes: &[usize]) -> MadeUpHost {
        for (index, &node) in nodes.iter().enumerate() {
            let (address, minor) = self.add_device("0x10de", node);
            self.write(&format!("dev/nvidia{minor}"), "");
            let text =
                format!("Model: \t A100\nGPU UUID: \t GPU-{index}abc-77\nDevice Minor: \t {minor}");
            self.write(&format!("proc/driver/nvidia/gpus/{address}/information"), &text);
        }
        self
    }

    pub fn with_amd(mut self, nodes: &[usize]) -> MadeUpHost {
        let properties = |index| format!("sys/class/kfd/kfd/topology/nodes/{index}/properties");
        self.write(&properties(0), "cpu_cores_count 32\nsimd_count 0\ndrm_render_minor 0");
        for (index, &node) in nodes.iter().enumerate() {
            let (address, minor) = self.add_device("0x1002", node);
            self.add_render_node(&address, minor);
            self.write(
                &properties(index + 4),
                &format!("simd_count 440\ndrm_render_minor {minor}"),
            );
        }
        self
    }

    /// Cards of two tiles, each of which has a folder that starts with `tile`.
    pub fn with_intel(mut self, nodes: &[usize], tile: &str) -> MadeUpHost {
        for &node in nodes {
            let (address, minor) = self.add_device("0x8086", node);
            self.add_render_node(&address, minor);
            (0..2).for_each(|n| {
                self.write(&format!("sys/bus/pci/devices/{address}/{tile}{n}/id"), "")
            });
        }
        self
    }
}
