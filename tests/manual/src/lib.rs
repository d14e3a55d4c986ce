//! Runs the code in the manual as doctests. It is apart from `rankwire`, whose package lacks the pages.
//!
//! A test fails if a page is missing here.
#![cfg(doctest)]

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    architecture: "docs/architecture.md",
    asynchronous: "docs/async.md",
    coherent: "docs/coherent.md",
    collectives: "docs/collectives.md",
    examples: "docs/examples.md",
    existing_programs: "docs/existing-programs.md",
    files: "docs/files.md",
    fortran: "docs/fortran.md",
    from_mpi: "docs/from-mpi.md",
    gpu_memory: "docs/gpu-memory.md",
    guide: "docs/guide.md",
    hangs_and_traces: "docs/hangs-and-traces.md",
    hosts: "docs/hosts.md",
    job_scripts: "docs/job-scripts.md",
    kernels: "docs/kernels.md",
    launcher: "docs/launcher.md",
    layouts: "docs/layouts.md",
    limits: "docs/limits.md",
    recovery: "docs/recovery.md",
    mpi: "docs/mpi.md",
    networks: "docs/networks.md",
    performance: "docs/performance.md",
    pools: "docs/pools.md",
    security: "docs/security.md",
    settings: "docs/settings.md",
    spawning: "docs/spawning.md",
    streams: "docs/streams.md",
    testing: "docs/testing.md",
    troubleshooting: "docs/troubleshooting.md",
    windows: "docs/windows.md",
}
