//! The flags of other launchers that are not among ours, and what becomes of each.

/// What the launcher does about a flag.
#[derive(Clone, Copy)]
pub enum Meaning {
    /// It stands for these flags of ours, in which `{}` is its value.
    Means(&'static str),
    /// It asks for what this launcher always does.
    Given,
    /// It only tunes another library or launcher.
    Ignored,
    /// It sets one of Open MPI's parameters, a few of which say where ranks run.
    Parameter,
    /// We would get it wrong. The text says what to do instead.
    Refused(&'static str),
}

use Meaning::{Given, Ignored, Means, Parameter, Refused};

/// Names, the number of values that follow, and the meaning.
const FLAGS: &[(&str, usize, Meaning)] = &[
    // Open MPI's.
    ("c", 1, Means("--np {}")),
    ("pernode", 0, Means("--ppn 1")),
    ("npersocket", 1, Means("--map-by ppr:{}:socket")),
    ("ppr", 1, Means("--map-by ppr:{}")),
    ("bynode loadbalance", 0, Means("--map-by node")),
    ("byslot", 0, Means("--map-by slot")),
    ("bycore", 0, Means("--map-by core")),
    ("bysocket", 0, Means("--map-by socket")),
    ("bind-to-core", 0, Means("--bind-to core")),
    ("bind-to-socket", 0, Means("--bind-to socket")),
    ("bind-to-none", 0, Means("--bind-to none")),
    ("display-map display-devel-map", 0, Means("--report-bindings")),
    ("display", 1, Means("--report-bindings")),
    ("enable-recovery", 0, Means("--keep-going")),
    ("output-filename output-directory", 1, Means("--output dir={}")),
    ("merge-stderr-to-stdout", 0, Means("--output merge-stderr-to-stdout")),
    ("no-tree-spawn", 0, Means("--fan-out 4194304")),
    (
        "oversubscribe allow-run-as-root q quiet noprefix report-state-on-timeout disable-recovery",
        0,
        Given,
    ),
    ("mca gmca omca prtemca pmixmca gprtemca gpmixmca", 2, Parameter),
    ("am tune prefix report-pid report-uri tmpdir max-vm-size memory-alloc-kinds", 1, Ignored),
    ("v verbose timestamp-output display-allocation display-topo get-stack-traces", 0, Ignored),
    (
        "debug-daemons debug-devel leave-session-attached hetero-nodes show-progress novm",
        0,
        Ignored,
    ),
    ("runtime-options rtos personality stream-buffering forward-signals gpu-support", 1, Ignored),
    ("fwd-environment", 0, Means("--genvall")),
    ("set-cwd-to-session-dir", 0, Refused("name a directory with -wdir")),
    ("report-child-jobs-separately", 0, Refused("a spawned job's failure always fails its parent")),
    ("xterm", 1, Refused("start the terminal as the program: xterm -e PROGRAM")),
    ("xml", 0, Refused("--tag-output marks each line with its rank")),
    (
        "debug debugger tv gdb",
        0,
        Refused("start the debugger as the program: xterm -e gdb PROGRAM"),
    ),
    (
        "preload-binary preload-files",
        0,
        Refused("copy the files first, or use a shared file system"),
    ),
    ("do-not-launch", 0, Refused("use --report-bindings with the program `true`")),
    (
        "continuous max-restarts",
        0,
        Refused("no rank is restarted; --keep-going lets the others go on"),
    ),
    ("ompi-server dvm nameserver", 1, Refused("there is no server that several launchers share")),
    ("add-host add-hostfile", 1, Refused("name all hosts with --host or --hostfile")),
    // Hydra's, in MPICH and in Intel MPI.
    ("gwdir", 1, Means("--global-wdir {}")),
    ("iface", 1, Means("-x FI_TCP_IFACE={}")),
    ("rr", 0, Means("--map-by node")),
    ("grr", 1, Means("--ppn {}")),
    ("print-rank-map", 0, Means("--report-bindings")),
    ("disable-auto-cleanup", 0, Means("--keep-going")),
    ("s", 1, Means("--stdin {}")),
    ("disable-x ordered-output disable-hostname-propagation enable-hostname-propagation", 0, Given),
    ("demux topolib membind rmk localhost order-nodes", 1, Ignored),
    ("enable-x pmi-port print-all-exitcodes profile hybrid-hosts", 0, Ignored),
    ("binding", 1, Refused("use --bind-to, and --cpus-per-rank for a domain's size")),
    ("rankmap", 1, Refused("list each rank's host with --host, as a,b,b,a")),
    ("genvexcl envexcl", 1, Refused("start the launcher with `env -u NAME`")),
    ("info", 0, Refused("`rankwire info` shows the build and its settings")),
    // Those of PALS, and the standard's own.
    ("cpu-bind", 1, Means("--bind-to {}")),
    ("no-transfer line-buffer", 0, Given),
    ("pmi mem-bind arch", 1, Ignored),
    ("no-vni", 0, Ignored),
    ("soft", 1, Refused("give one number of ranks with -n")),
];

/// The number of values and the meaning of the flag called `name`.
pub fn flag(name: &str) -> Option<(usize, Meaning)> {
    let row = FLAGS.iter().find(|(names, ..)| names.split(' ').any(|known| known == name));
    row.map(|&(_, values, meaning)| (values, meaning))
}

/// The meaning of `--mca NAME VALUE`.
pub fn parameter(name: &str, value: &str) -> Meaning {
    let is_on = matches!(&*value.to_ascii_lowercase(), "1" | "true" | "yes");
    match name {
        "plm_rsh_agent" | "plm_ssh_agent" | "orte_rsh_agent" if !value.contains(':') => {
            Means("--launcher-exec {}")
        }
        "plm_rsh_args" | "plm_ssh_args" => Means("--launcher-args {}"),
        "plm_rsh_no_tree_spawn" | "plm_ssh_no_tree_spawn" if is_on => Means("--fan-out 4194304"),
        "plm" if matches!(value, "rsh" | "ssh" | "^slurm") => Means("--launcher ssh"),
        "rmaps_base_mapping_policy" | "rmaps_default_mapping_policy" => Means("--map-by {}"),
        "hwloc_base_binding_policy" | "hwloc_default_binding_policy" => Means("--bind-to {}"),
        "orte_default_hostfile" | "prte_default_hostfile" => Means("--default-hostfile {}"),
        "mpi_ft_enable" if is_on => Means("--keep-going"),
        _ => Ignored,
    }
}
