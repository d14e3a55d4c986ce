"""Says who runs in each suite, and with which command."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

from . import CompareError, imb
from .peers import Mpi, Peers, version
from .results import (
    BENCH_TESTS,
    LIMIT,
    ONE_SIDED_TESTS,
    OURS,
    YARDSTICK_TESTS,
    Role,
    Row,
    parse_output,
)


@dataclass(frozen=True)
class Suite:
    """One table of the docs: of the sweep on host memory, or of a program on a GPU."""

    title: str
    memories: tuple[str, str]
    """The memory of rank 0 and of rank 1."""
    tcp: bool = False
    reference: str | None = None
    """A contender that gets a ratio column of its own."""
    not_run: tuple[str, ...] = ()
    not_in_mean: tuple[str, ...] = ()
    """Tests in which the peers are so slow that they would swamp the other rows."""
    ranks: int = 2
    tests: tuple[str, ...] = (*YARDSTICK_TESTS, *BENCH_TESTS)
    """What the yardstick runs."""
    is_solver: bool = False
    """Whether `solver.c` runs in place of the yardstick."""
    is_files: bool = False
    """Whether `files.c` runs in place of the sweep."""
    imb: str | None = None
    """The program of the Intel MPI Benchmarks that runs in place of the sweep."""

    @property
    def has_bands(self) -> bool:
        """Whether its rows are so many that tables show their means."""
        return self.is_solver or not self.needs_gpu

    @property
    def needs_gpu(self) -> bool:
        return self.memories != ("host", "host")


STRIDED = ("strided",)
HOST = ("host", "host")
SUITES = {
    "imb": Suite("IMB-MPI1, 2 ranks", HOST, imb="IMB-MPI1"),
    "imb-16": Suite("IMB-MPI1, 16 ranks on one node", HOST, ranks=16, imb="IMB-MPI1"),
    "imb-tcp": Suite("IMB-MPI1 over tcp", HOST, True, imb="IMB-MPI1"),
    "imb-nbc": Suite("IMB-NBC, 2 ranks", HOST, imb="IMB-NBC"),
    "imb-rma": Suite("IMB-RMA, 2 ranks", HOST, imb="IMB-RMA"),
    "host": Suite("Host memory, one node", HOST),
    "host-16": Suite("Host memory, 16 ranks on one node", HOST, ranks=16),
    "host-tcp": Suite("Host memory over tcp", HOST, True),
    **{
        f"solver-{ranks}": Suite(
            f"A solver's steps, {ranks} ranks on one GPU",
            ("device", "device"),
            ranks=ranks,
            is_solver=True,
        )
        for ranks in (2, 4, 8)
    },
    **{
        f"files-{ranks}": Suite(
            f"A 3-D array in one file, {ranks} ranks", HOST, ranks=ranks, is_files=True
        )
        for ranks in (2, 8)
    },
    "device": Suite("CUDA device memory, one node", ("device", "device"), not_in_mean=STRIDED),
    "device-rma": Suite(
        "Windows in CUDA device memory, one node", ("device", "device"), tests=(*ONE_SIDED_TESTS,)
    ),
    "mixed": Suite(
        "A device buffer and a host buffer, one node", ("device", "host"), not_in_mean=STRIDED
    ),
    "managed": Suite("CUDA managed memory, one node", ("managed", "managed"), not_run=STRIDED),
    "device-tcp": Suite(
        "CUDA device memory over tcp", ("device", "device"), True, "ours, host", not_in_mean=STRIDED
    ),
}
LIBFABRIC_TCP = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
SOLVER_MEMORIES = "device,managed,pool,virtual"
SWEEP_NAMES = {"latency": "pingpong", "bandwidth": "stream", "rate": "processes"}
"""What the sweep calls the yardstick's tests."""

Job = list[list[str]]
"""The arguments of each rank."""


@dataclass(frozen=True)
class Contender:
    """A command that prints figures. Commands of one name share a column."""

    name: str
    role: Role
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    runs_once: bool = False
    parse: Callable[[str], dict[Row, float]] = parse_output

    @property
    def key(self) -> str:
        """The name as `--only` takes it."""
        return "-".join(re.findall(r"\w+", self.name.lower()))


def sweep_contenders(
    suite: Suite, ours: Path | None, peers: Peers, wanted: list[str] | None, flags: Sequence[str]
) -> list[Contender]:
    """Everybody in a suite on host memory, ourselves first. `flags` go to the sweep."""
    libfabric = peers.prefix("libfabric") if suite.tcp else None
    names = [SWEEP_NAMES.get(test, test) for test in wanted or ["*", "threads"]]
    # Threads run apart, so that no other row pays for MPI_THREAD_MULTIPLE.
    runs = [[name for name in names if name not in ["threads", *BENCH_TESTS]]]
    runs.append([name for name in names if name == "threads"])
    entrants = []
    for tests in filter(None, runs):
        job = [["--tests", ",".join(tests), *flags]] * suite.ranks
        if ours:
            entrants.append(_ours(suite, peers.build(OURS, ours, "sweep"), libfabric, job))
            if tests == ["threads"] and suite.ranks > 2:
                # What a rank would choose if it had started on the cores that its threads take.
                entrants[-1].environment["RANKWIRE_WORKERS"] = str(min(16, suite.ranks // 2 + 1))
        if mpich := peers.mpi("mpich", "sweep"):
            entrants.append(_mpich(suite, mpich, libfabric, job))
        if openmpi := peers.mpi("openmpi", "sweep"):
            entrants += _openmpi(suite, openmpi, job)
        if intel := peers.mpi("intel", "sweep"):
            entrants.append(_intel(suite, intel, libfabric, job))
    if ours:
        entrants += _variants(suite, ours, libfabric, "", [n for n in names if n in BENCH_TESTS])
    return entrants


def file_contenders(suite: Suite, ours: Path | None, peers: Peers) -> list[Contender]:
    """Everybody in a suite of files, ourselves first."""
    job: Job = [[]] * suite.ranks
    entrants = [_ours(suite, peers.build(OURS, ours, "files"), None, job)] if ours else []
    if mpich := peers.mpi("mpich", "files"):
        entrants.append(_mpich(suite, mpich, None, job))
    if openmpi := peers.mpi("openmpi", "files"):
        entrants += _openmpi(suite, openmpi, job)
    if intel := peers.mpi("intel", "files"):
        entrants.append(_intel(suite, intel, None, job))
    return entrants


def imb_contenders(
    suite: Suite, ours: Path | None, peers: Peers, wanted: list[str] | None, sizes: str | None
) -> list[Contender]:
    """Everybody who has MPICH's ABI, ourselves first. All run the binary in Intel's wheel."""
    intel = peers.prefix("intel")
    if intel is None or suite.imb is None:
        raise CompareError(f"{suite.imb} comes with Intel MPI, which --intel has left out")
    libfabric = peers.prefix("libfabric") if suite.tcp else None
    program = intel / "bin" / suite.imb
    job = [imb.arguments(suite.imb, suite.ranks, wanted, sizes)] * suite.ranks
    entrants = [_ours(suite, Mpi(ours, program), libfabric, job)] if ours else []
    if mpich := peers.prefix("mpich"):
        entrants.append(_mpich(suite, Mpi(mpich, program), libfabric, job))
    entrants.append(_intel(suite, Mpi(intel, program), libfabric, job))
    return [replace(it, parse=imb.parse_output) for it in entrants]


def solver_contenders(
    suite: Suite, ours: Path | None, peers: Peers, wanted: list[str] | None, memories: str | None
) -> list[Contender]:
    """Everybody in a solver's suite, ourselves first. The limit is its kernels with no calls."""
    arguments = [memories or SOLVER_MEMORIES, ",".join(wanted or ["all"])]
    job, entrants = [arguments] * suite.ranks, []
    if ours:
        mpi = peers.build(OURS, ours, "solver")
        alone = _ours(suite, mpi, None, [[*arguments, "kernels"]] * suite.ranks)
        entrants.append(_ours(suite, mpi, None, job))
        entrants.append(replace(alone, name=LIMIT, role=Role.LIMIT, runs_once=True))
    if openmpi := peers.mpi("openmpi", "solver"):
        entrants += _openmpi(suite, openmpi, job)
    return entrants


def yardstick_contenders(
    name: str, ours: Path | None, peers: Peers, wanted: list[str] | None
) -> list[Contender]:
    """Everybody in the GPU suite `name`, ourselves first. conda-forge's MPICH has no CUDA."""
    suite = SUITES[name]
    wanted = wanted or list(suite.tests)
    if unknown := [test for test in wanted if test not in suite.tests]:
        raise CompareError(f"--tests: {name} has no `{unknown[0]}`, only {', '.join(suite.tests)}")
    is_one_sided = wanted[0] in ONE_SIDED_TESTS
    libfabric = peers.prefix("libfabric") if suite.tcp else None
    tests = ",".join(test for test in wanted if test not in [*suite.not_run, *BENCH_TESTS])
    extras = [test for test in wanted if test in BENCH_TESTS]
    entrants = _variants(suite, ours, libfabric, tests, extras) if ours and not is_one_sided else []
    if not tests:
        return entrants
    job = [[memory, tests] for memory in suite.memories]
    if ours:
        mpi = peers.build(OURS, ours, "yardstick")
        entrants.insert(0, _ours(suite, mpi, libfabric, job))
        if suite.tcp:
            on_host = _ours(suite, mpi, libfabric, [["host", tests]] * 2)
            entrants.append(replace(on_host, name="ours, host", role=Role.VARIANT))
    if openmpi := peers.mpi("openmpi", "yardstick"):
        entrants += _openmpi(suite, openmpi, job)
    if not is_one_sided and (bare := peers.bare):
        # Starting CUDA takes longer than the measuring, and a GPU's figures hardly vary.
        entrants.append(Contender(LIMIT, Role.LIMIT, [str(bare), name, tests], runs_once=True))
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


def _ranks(program: Path, job: Job) -> list[str]:
    """What follows a launcher's own flags."""
    words = []
    for arguments, alike in groupby(job):
        words += [":", "-n", str(len(list(alike))), str(program), *arguments]
    return words[1:]


def _search_first(variable: str, folder: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def _ours(suite: Suite, mpi: Mpi, libfabric: Path | None, job: Job) -> Contender:
    environment = {"RANKWIRE_TRANSPORT": "auto"}
    versions = {}
    if suite.tcp:
        environment = {"RANKWIRE_TRANSPORT": "ofi"} | LIBFABRIC_TCP
    if libfabric:
        environment |= _search_first("LD_LIBRARY_PATH", libfabric / "lib")
        versions["libfabric"] = version(libfabric, "libfabric")
    launcher = [str(mpi.prefix / "bin/rankwire"), "run", *(["--replace-mpi"] if suite.imb else [])]
    launcher += ["--bind-to", "core"]
    return Contender(OURS, Role.OURS, launcher + _ranks(mpi.program, job), environment, versions)


def _variants(
    suite: Suite, prefix: Path, libfabric: Path | None, tests: str, extras: list[str]
) -> list[Contender]:
    """The columns of `rankwire bench`. Only it has the tests in `extras`."""
    binary = prefix / "bin/rankwire"

    def bench(memory: str, its_tests: str, *flags: str) -> list[str]:
        return ["bench", "--memory", memory, "--tests", its_tests, "--csv", *flags]

    def launched(memories: tuple[str, str], its_tests: str, *flags: str) -> Contender:
        job = [bench(memory, its_tests, *flags) for memory in memories]
        return _ours(suite, Mpi(prefix, binary), libfabric, job)

    is_plain = not suite.tcp and suite.memories in [("host", "host"), ("device", "device")]
    bench_tests = ",".join(filter(None, [tests, *(extras if is_plain else [])]))
    variants = {"bench": launched(suite.memories, bench_tests)} if bench_tests else {}
    if tests and is_plain:
        variants["scattered"] = launched(suite.memories, tests, "--scatter")
        in_one_process = [str(binary), *bench("device", tests, "--threads")]
        variants["threads"] = replace(variants["bench"], command=in_one_process)
        variants["cuda-slice"] = launched(("cuda-slice", "cuda-slice"), tests)
    return [replace(it, name=f"ours, {name}", role=Role.VARIANT) for name, it in variants.items()]


def _mpich(suite: Suite, mpi: Mpi, libfabric: Path | None, job: Job) -> Contender:
    environment = {"UCX_TLS": "sm,self"}
    if suite.tcp:
        environment = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1"} | LIBFABRIC_TCP
    if libfabric:
        # MPICH's RPATH outranks LD_LIBRARY_PATH, and both must run on the same library.
        environment["LD_PRELOAD"] = str(libfabric / "lib/libfabric.so.1")
    # With this, a prefix also works away from where it was installed.
    environment |= _search_first("LD_LIBRARY_PATH", mpi.prefix / "lib")
    launcher = [str(mpi.prefix / "bin/mpiexec"), "-bind-to", "core"]
    versions = {"MPICH": version(mpi.prefix, "mpich")}
    command = launcher + _ranks(mpi.program, job)
    return Contender("MPICH", Role.PEER, command, environment, versions)


def _intel(suite: Suite, mpi: Mpi, libfabric: Path | None, job: Job) -> Contender:
    environment = {"I_MPI_FABRICS": "ofi" if suite.tcp else "shm"} | LIBFABRIC_TCP
    environment |= {"I_MPI_PIN_DOMAIN": "core", "I_MPI_PIN_ORDER": "compact"}
    if suite.tcp:
        # Its collectives would otherwise still work in shared memory.
        environment["I_MPI_COLL_INTRANODE"] = "pt2pt"
    environment |= {"I_MPI_ROOT": str(mpi.prefix)} | _search_first("PATH", mpi.prefix / "bin")
    # The program's run path may name MPICH's library, which has the same name.
    libraries = [mpi.prefix / "lib/libmpi.so.12"]
    if libfabric:
        libraries.append(libfabric / "lib/libfabric.so.1")
    launcher = [str(mpi.prefix / "bin/mpiexec"), "-launcher", "fork", "-iface", "lo"]
    launcher += ["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    launcher += ["-genv", "LD_PRELOAD", ":".join(map(str, libraries))]
    versions = {"Intel MPI": version(mpi.prefix, "impi_rt")}
    command = launcher + _ranks(mpi.program, job)
    return Contender("Intel MPI", Role.PEER, command, environment, versions)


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


def _openmpi(suite: Suite, mpi: Mpi, job: Job) -> list[Contender]:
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
    command = launcher + _ranks(mpi.program, job)
    versions = {"Open MPI": version(mpi.prefix, "openmpi"), "UCX": version(mpi.prefix, "ucx")}
    return [
        Contender(f"Open MPI {name}", Role.PEER, command, common | settings, versions)
        for name, settings in _openmpi_settings(suite).items()
    ]
