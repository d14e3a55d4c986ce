"""Says who runs in each suite, and with which command."""

import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from . import CompareError
from .peers import Mpi, Peers, version
from .results import BENCH_TESTS, LIMIT, OURS, Role


@dataclass(frozen=True)
class Suite:
    """One table of the docs."""

    title: str
    memories: tuple[str, str]
    """The memory of rank 0 and of rank 1."""
    tcp: bool = False
    reference: str | None = None
    """A contender that gets a ratio column of its own."""
    not_run: tuple[str, ...] = ()
    not_in_mean: tuple[str, ...] = ()
    """Tests in which the peers are so slow that they would swamp the other rows."""

    @property
    def needs_gpu(self) -> bool:
        return self.memories != ("host", "host")


STRIDED = ("strided",)
SUITES = {
    "host": Suite("Host memory, one node", ("host", "host")),
    "host-tcp": Suite("Host memory over tcp", ("host", "host"), True, "MPICH"),
    "device": Suite("CUDA device memory, one node", ("device", "device"), not_in_mean=STRIDED),
    "mixed": Suite(
        "A device buffer and a host buffer, one node", ("device", "host"), not_in_mean=STRIDED
    ),
    "managed": Suite("CUDA managed memory, one node", ("managed", "managed"), not_run=STRIDED),
    "device-tcp": Suite(
        "CUDA device memory over tcp", ("device", "device"), True, "ours, host", not_in_mean=STRIDED
    ),
}
LIBFABRIC_TCP = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@dataclass(frozen=True)
class Contender:
    """A command that prints the yardstick's CSV."""

    name: str
    role: Role
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    runs_once: bool = False

    @property
    def key(self) -> str:
        """The name as `--only` takes it."""
        return "-".join(re.findall(r"\w+", self.name.lower()))


def contenders(name: str, ours: Mpi | None, peers: Peers, wanted: list[str]) -> list[Contender]:
    """Everybody in the suite `name`, ourselves first."""
    suite = SUITES[name]
    libfabric = peers.prefix("libfabric") if suite.tcp else None
    tests = ",".join(test for test in wanted if test not in [*suite.not_run, *BENCH_TESTS])
    extras = [test for test in wanted if test in BENCH_TESTS]
    entrants = _ours(suite, ours, libfabric, tests, extras) if ours else []
    if not tests:
        return entrants
    # conda-forge's MPICH has no CUDA.
    if not suite.needs_gpu and (mpich := peers.mpi("mpich")):
        entrants.append(_mpich(suite, mpich, libfabric, tests))
    if openmpi := peers.mpi("openmpi"):
        entrants += _openmpi(suite, openmpi, tests)
    if bare := peers.bare:
        # Starting CUDA takes longer than the measuring, and a GPU's figures hardly vary.
        command = [str(bare), name, tests]
        entrants.append(Contender(LIMIT, Role.LIMIT, command, runs_once=suite.needs_gpu))
    return entrants


def select(lineups: dict[str, list[Contender]], patterns: list[str]) -> dict[str, list[Contender]]:
    """Keeps each suite's contenders whose keys match. A pattern must match in some suite."""
    keys = sorted({contender.key for lineup in lineups.values() for contender in lineup})
    wanted: set[str] = set()
    for pattern in patterns:
        matches = [key for key in keys if fnmatchcase(key, pattern.strip().lower())]
        if not matches:
            raise CompareError(f"--only: `{pattern}` is not one of {', '.join(keys)}")
        wanted.update(matches)
    return {name: [c for c in lineup if c.key in wanted] for name, lineup in lineups.items()}


def _ranks(programs: list[list[str]]) -> list[str]:
    first, second = programs
    return ["-n", "2", *first] if first == second else ["-n", "1", *first, ":", "-n", "1", *second]


def _search_first(variable: str, folder: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def _ours(
    suite: Suite, mpi: Mpi, libfabric: Path | None, tests: str, extras: list[str]
) -> list[Contender]:
    binary = str(mpi.prefix / "bin/rankwire")
    launcher = [binary, "run", "--bind-to", "core"]
    environment = {"RANKWIRE_TRANSPORT": "auto"}
    versions = {}
    if suite.tcp:
        environment = {"RANKWIRE_TRANSPORT": "ofi"} | LIBFABRIC_TCP
    if libfabric:
        environment |= _search_first("LD_LIBRARY_PATH", libfabric / "lib")
        versions["libfabric"] = version(libfabric, "libfabric")

    def bench(memory: str, its_tests: str, *flags: str) -> list[str]:
        return [binary, "bench", "--memory", memory, "--tests", its_tests, "--csv", *flags]

    def launched(memories: tuple[str, str], its_tests: str, *flags: str) -> list[str]:
        return launcher + _ranks([bench(memory, its_tests, *flags) for memory in memories])

    is_plain = not suite.tcp and suite.memories in [("host", "host"), ("device", "device")]
    bench_tests = ",".join(filter(None, [tests, *(extras if is_plain else [])]))
    variants = {"bench": launched(suite.memories, bench_tests)} if bench_tests else {}
    if tests and suite.tcp and suite.needs_gpu:
        variants["host"] = launcher + _ranks([[str(mpi.yardstick), "host", tests]] * 2)
    elif tests and is_plain:
        other = "cuda-slice" if suite.needs_gpu else "shared"
        variants["scattered"] = launched(suite.memories, tests, "--scatter")
        variants["threads"] = bench(suite.memories[0], tests, "--threads")
        variants[other] = launched((other, other), tests)
    command = launcher + _yardsticks(suite, mpi, tests)
    return ([Contender(OURS, Role.OURS, command, environment, versions)] if tests else []) + [
        Contender(f"ours, {name}", Role.VARIANT, command, environment)
        for name, command in variants.items()
    ]


def _yardsticks(suite: Suite, mpi: Mpi, tests: str) -> list[str]:
    return _ranks([[str(mpi.yardstick), memory, tests] for memory in suite.memories])


def _mpich(suite: Suite, mpi: Mpi, libfabric: Path | None, tests: str) -> Contender:
    environment = {"UCX_TLS": "sm,self"}
    if suite.tcp:
        environment = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1"} | LIBFABRIC_TCP
    if libfabric:
        # MPICH's RPATH outranks LD_LIBRARY_PATH, and both must run on the same library.
        environment["LD_PRELOAD"] = str(libfabric / "lib/libfabric.so.1")
    launcher = [str(mpi.prefix / "bin/mpiexec"), "-bind-to", "core"]
    versions = {"MPICH": version(mpi.prefix, "mpich")}
    command = launcher + _yardsticks(suite, mpi, tests)
    return Contender("MPICH", Role.PEER, command, environment, versions)


def _openmpi_settings(suite: Suite) -> dict[str, dict[str, str]]:
    """Each configuration's environment, which unlike `-x` reaches both programs of a launch."""

    def ob1(btl: str, **more: str) -> dict[str, str]:
        settings = {"pml": "ob1", "btl": btl} | more
        return {f"OMPI_MCA_{name}": value for name, value in settings.items()}

    def ucx(transports: str, **more: str) -> dict[str, str]:
        settings = {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
        chosen = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        return chosen | {"UCX_TLS": transports} | more

    if suite.tcp:
        transports = "tcp,self,cuda_copy" if suite.needs_gpu else "tcp,self"
        return {
            "ob1": ob1("tcp,self", btl_tcp_if_include="lo"),
            "UCX": ucx(transports, UCX_NET_DEVICES="lo"),
        }
    if not suite.needs_gpu:
        return {"ob1": ob1("sm,self"), "UCX": ucx("sm,self")}
    settings = {"ob1": ob1("smcuda,self"), "UCX": ucx("sm,self,cuda_copy,cuda_ipc")}
    if suite.memories == ("device", "device"):
        # On a shared GPU, going through the host beats IPC at middling sizes.
        settings["ob1, no IPC"] = ob1("smcuda,self", btl_smcuda_use_cuda_ipc="0")
        settings["UCX, no IPC"] = ucx("sm,self,cuda_copy")
    return settings


def _openmpi(suite: Suite, mpi: Mpi, tests: str) -> list[Contender]:
    common = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_coll": "^ucc",
        # With these, a prefix also works away from where it was installed.
        "OPAL_PREFIX": str(mpi.prefix),
        "PRTE_PREFIX": str(mpi.prefix),
        "PMIX_PREFIX": str(mpi.prefix),
        "UCX_MODULE_DIR": str(mpi.prefix / "lib/ucx"),
    }
    common |= _search_first("PATH", mpi.prefix / "bin")
    common |= _search_first("LD_LIBRARY_PATH", mpi.prefix / "lib")
    if suite.needs_gpu:
        common["OMPI_MCA_opal_cuda_support"] = "1"
    launcher = [str(mpi.prefix / "bin/mpirun"), "--bind-to", "core"]
    command = launcher + _yardsticks(suite, mpi, tests)
    versions = {"Open MPI": version(mpi.prefix, "openmpi"), "UCX": version(mpi.prefix, "ucx")}
    return [
        Contender(f"Open MPI {name}", Role.PEER, command, common | settings, versions)
        for name, settings in _openmpi_settings(suite).items()
    ]
