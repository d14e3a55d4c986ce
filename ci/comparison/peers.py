"""Installs the peers from conda-forge and PyPI, and builds the programs that they run."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import CompareError

C_FLAGS = {"yardstick": ["-O2"], "solver": ["-O2"], "files": ["-O2"], "sweep": ["-O3", "-pthread"]}
BARE = Path(__file__).with_name("bare.c")
DIST = Path(__file__).resolve().parents[1] / "dist"
PACKAGES = {
    "mpich": ["mpich=5.0"],
    "openmpi": ["openmpi=5.0", "ucx"],
    "intel": ["impi-rt==2021.*"],
    "libfabric": ["libfabric=2"],
}
"""Intel MPI is a wheel, and the others are conda's."""
WITNESS = {
    "mpich": "bin/mpiexec",
    "openmpi": "bin/mpirun",
    "intel": "bin/IMB-MPI1",
    "libfabric": "lib/libfabric.so.1",
}


@dataclass(frozen=True)
class Mpi:
    """An MPI installation and one of the timing programs, built for it."""

    prefix: Path
    program: Path


class Peers:
    """Finds each installation on first need, so that a suite installs only what it runs."""

    def __init__(self, cache: Path, given: dict[str, str | None]) -> None:
        self._cache = cache.resolve()
        self._given = given
        self._built: dict[tuple[str, str], Mpi] = {}

    def prefix(self, name: str) -> Path | None:
        """Where `name` is installed, or None if the user left it out."""
        given = self._given[name]
        if given == "none":
            return None
        if not given:
            return self.installed(name)
        prefix = Path(given).resolve()
        if not (prefix / WITNESS[name]).exists():
            raise CompareError(f"--{name} {given}: that prefix has no {WITNESS[name]}")
        return prefix

    def installed(self, name: str) -> Path:
        """The cache's own installation of `name`."""
        prefix = self._cache / name
        if not (prefix / WITNESS[name]).exists():
            _install(name, prefix)
        return prefix

    def mpi(self, name: str, program: str) -> Mpi | None:
        """The peer `name`, unless the user left it out."""
        prefix = self.prefix(name)
        if prefix and name == "intel":
            # Its wheel has no headers, so it runs the program that was built for MPICH.
            mpich = self.prefix("mpich") or self.installed("mpich")
            return Mpi(prefix, self.build("mpich", mpich, program).program)
        return self.build(name, prefix, program) if prefix else None

    def ours(self, given: str | None) -> Path | None:
        """Our own prefix, which `ci/dist` makes in the cache unless one is given."""
        if given == "none":
            return None
        prefix = Path(given).resolve() if given else self._cache / "rankwire"
        if not given:
            print("building rankwire", flush=True)
            run_step([str(DIST), str(prefix)])
        if not (prefix / "bin/rankwire").exists():
            raise CompareError(f"--prefix {given}: it has no bin/rankwire; make it with ci/dist")
        return prefix

    def build(self, name: str, prefix: Path, program: str) -> Mpi:
        """A prefix without `mpicc` must bring the program in its own `bin`."""
        if (name, program) not in self._built:
            self._built[name, program] = Mpi(prefix, self._compile(name, prefix, program))
        return self._built[name, program]

    @cached_property
    def bare(self) -> Path | None:
        """The program that measures the limits, built for this processor, if there is a gcc."""
        if shutil.which("gcc") is None:
            print("found no gcc, so the limits are left out", flush=True)
            return None
        program = self._cache / "bare"
        self._cache.mkdir(parents=True, exist_ok=True)
        run_step(["gcc", "-O3", "-march=native", "-pthread", str(BARE), "-o", str(program), "-ldl"])
        return program

    def _compile(self, name: str, prefix: Path, program: str) -> Path:
        compiler, prebuilt = prefix / "bin/mpicc", prefix / "bin" / program
        if not compiler.exists():
            if prebuilt.exists():
                return prebuilt
            raise CompareError(f"{prefix} has neither bin/mpicc nor bin/{program}")
        source, built = Path(__file__).with_name(f"{program}.c"), self._cache / f"{program}-{name}"
        self._cache.mkdir(parents=True, exist_ok=True)
        run_step(
            [str(compiler), *C_FLAGS[program], str(source), "-o", str(built), "-ldl"]
            + [f"-Wl,-rpath,{prefix}/lib"],
            {"MPICH_CC": "gcc", "OMPI_CC": "gcc"},
        )
        return built


def version(prefix: Path, package: str) -> str:
    """The version of a conda package or a wheel, from the name of its record."""
    for record in prefix.glob(f"lib/python*/site-packages/{package}-*.dist-info"):
        return record.stem.partition("-")[2]
    for record in prefix.glob(f"conda-meta/{package}-[0-9]*.json"):
        return record.stem.rsplit("-", 2)[1]
    return "(version unknown)"


def run_step(command: list[str], environment: dict[str, str] | None = None) -> str:
    """Runs a preparing command and returns what it printed."""
    try:
        done = subprocess.run(
            command,
            env=os.environ | (environment or {}),
            capture_output=True,
            text=True,
            check=False,
        )
    except OSError as error:
        raise CompareError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise CompareError(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _install(name: str, prefix: Path) -> None:
    if name == "intel":
        print(f"installing {name} in {prefix}", flush=True)
        run_step([sys.executable, "-m", "venv", str(prefix)])
        run_step([str(prefix / "bin/pip"), "install", "--no-deps", *PACKAGES[name]])
        return
    installer = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if installer is None:
        raise CompareError(
            f"installing {name} needs micromamba, mamba or conda; "
            f"or pass --{name} PREFIX, or --{name} none to leave it out"
        )
    print(f"installing {name} in {prefix}", flush=True)
    channel = ["--override-channels", "-c", "conda-forge"]
    run_step([installer, "create", "-y", "-p", str(prefix), *channel, *PACKAGES[name]])
