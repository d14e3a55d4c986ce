"""Says what a bundle holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """Programs of one package that are run together. The package's binaries travel with them."""

    package: str
    target: str | None = None
    """One test or example; by default, every integration test."""
    arguments: tuple[str, ...] = ("cuda",)
    timeout: int = 120
    """Seconds for each program."""
    is_test: bool = True
    """Anything else runs only when named, and its output is shown."""
    c_source: str | None = None
    """An MPI program to run on three ranks, in place of cargo's targets."""


PARTS = {
    "gpu-attr": Part("gpu-attr", "cuda", arguments=(), timeout=30),
    "gpu-mem": Part("gpu-mem", "conformance", ("cuda::",)),
    "netmod-shm": Part("netmod-shm", "shm", ("cuda::",)),
    "suite": Part("rankwire-suite", timeout=300),
    "examples": Part("rankwire-examples"),
    "mpi": Part(
        "rankwire-mpi",
        timeout=60,
        c_source="crates/rankwire-mpi/tests/programs/driven/any_memory.c",
    ),
    "mpi-streams": Part(
        "rankwire-mpi",
        timeout=60,
        c_source="crates/rankwire-mpi/tests/programs/driven/cuda_streams.c",
    ),
    "time-copies": Part("gpu-mem", "time_copies", arguments=(), is_test=False),
}

MANIFEST = "programs.json"
"""The names of each bundled part's programs."""
PACKED = "packed.tar.xz"
"""The test programs and their libraries."""
LIBFABRIC2 = "lib"
"""The packed folder of libfabric 2.x, which also stands in for the system's."""
LIBFABRIC_CUDA = "libfabric-cuda"
"""The packed folder of the libfabric that takes CUDA memory, and of its CUDA runtime."""
PREFIX = "prefix"
"""The folder that `ci/dist` lays out."""
