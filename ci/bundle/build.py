"""Builds the parts with cargo and packs them."""

import argparse
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from comparison import CompareError
from comparison.peers import Peers, run_step

from .parts import LIBFABRIC2, LIBFABRIC_CUDA, MANIFEST, PACKED, PARTS, PREFIX, Part

ROOT = Path(__file__).resolve().parents[2]
MAX_BYTES = 30_000_000
# Link-time optimisation would compile the whole library again for every test program.
TEST_PROFILE = ["inherits='release'", "lto='off'", "incremental=true"]
RUNNER_FILES = [f"bundle/{name}.py" for name in ("__init__", "parts", "runner")]
RUNNER_FILES += [f"comparison/{name}.py" for name in ("__init__", "machine")]

Json = dict[str, Any]


def _cargo(*arguments: str) -> list[Json]:
    done = subprocess.run(["cargo", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def _artifacts(*arguments: str) -> list[Json]:
    messages = _cargo("build", "--message-format=json-render-diagnostics", *arguments)
    return [message for message in messages if message["reason"] == "compiler-artifact"]


def _is_run_by(part: Part, target: Json) -> bool:
    if part.target is None:
        return bool(target["kind"] == ["test"])
    return target["name"] == part.target and target["kind"] in (["test"], ["example"])


def _build_parts(names: list[str]) -> tuple[dict[str, list[str]], dict[str, Path]]:
    """Returns the programs that each part runs, and every file to pack by its name there."""
    metadata = _cargo("metadata", "--no-deps", "--format-version=1")[0]
    packages = {package["name"]: package for package in metadata["packages"]}
    programs: dict[str, list[str]] = {}
    flags, packed_names = [], {}
    for name in names:
        part = PARTS[name]
        if part.package not in packages:
            print(f"left out {name}: there is no package {part.package}", file=sys.stderr)
            continue
        if part.c_source:
            programs[name] = [f"{name}.{Path(part.c_source).stem}"]
            continue
        programs[name] = []
        for target in packages[part.package]["targets"]:
            kind, packed_name = target["kind"][0], target["name"]
            if _is_run_by(part, target):
                packed_name = f"{name}.{packed_name}"
                programs[name].append(packed_name)
            elif kind != "bin" and (kind != "example" or part.target):
                continue
            flags.append(f"--{kind}={target['name']}")
            packed_names[target["src_path"]] = packed_name
        if not programs[name]:
            raise CompareError(f"{part.package} has no {part.target or 'integration test'}")
    if not flags:
        return programs, {}
    # The same packages whichever parts are wanted, so that features and cargo's cache stay put.
    tested = [p.package for p in PARTS.values() if p.package in packages and not p.c_source]
    flags += [f"--package={package}" for package in tested]
    flags += [f"--config=profile.bundle.{setting}" for setting in TEST_PROFILE]
    files = {}
    for artifact in _artifacts("--profile=bundle", *flags):
        target = artifact["target"]
        if target["src_path"] in packed_names:
            files[packed_names[target["src_path"]]] = Path(artifact["executable"])
        elif "cdylib" in target["kind"]:
            paths = map(Path, artifact["filenames"])
            files |= {path.name: path for path in paths if path.suffix == ".so"}
    return programs, files


def _make_prefix(folder: Path) -> None:
    """Builds the launcher and the MPI library in one call, and lays them out, stripped."""
    prefix = folder.resolve() / PREFIX
    shutil.rmtree(prefix, ignore_errors=True)
    subprocess.run([ROOT / "ci/dist", prefix], check=True)
    run_step(["strip", str(prefix / "bin/rankwire"), str(prefix / "lib/libmpi_abi.so.1")])
    (folder / "rankwire").unlink(missing_ok=True)
    (folder / "rankwire").symlink_to(f"{PREFIX}/bin/rankwire")


def _compile(source: str, folder: Path, program: Path) -> Path:
    """The runner puts the prefix's library on the search path."""
    mpicc = folder / PREFIX / "bin/mpicc"
    run_step([str(mpicc), "-O1", str(ROOT / source), "-o", str(program), "-ldl"])
    return program


def _libfabric() -> dict[str, Path]:
    """libfabric 2.x and the libraries that it takes from its own folder."""
    if given := os.environ.get("TEST_LIBFABRIC2"):
        folder = Path(given).resolve()
    else:
        try:
            folder = Peers(ROOT / "target/tools", {}).installed("libfabric") / "lib"
        except CompareError:
            advice = "set TEST_LIBFABRIC2 or install micromamba"
            print(f"left out libfabric, which conda did not provide: {advice}", file=sys.stderr)
            return {}
    library = folder / "libfabric.so.1"
    needed = map(Path, re.findall(r"=> (.*) \(0x", run_step(["ldd", str(library)])))
    return {f"{LIBFABRIC2}/{it.name}": it for it in [library, *needed] if it.parent == folder}


def _libfabric_cuda() -> dict[str, Path]:
    """The libfabric that takes CUDA memory, which is built on first need, and its CUDA runtime."""
    script = [ROOT / "ci/machines/libfabric-cuda"]
    folder = Path(subprocess.check_output(script, text=True).rstrip("\n"))
    return {f"{LIBFABRIC_CUDA}/{path.name}": path for path in folder.iterdir()}


def _pack(files: dict[str, Path], destination: Path) -> None:
    """The programs share most of their code, which a dictionary of several programs finds."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 64 << 20}]
    with (
        tempfile.TemporaryDirectory() as scratch,
        lzma.open(destination, "wb", filters=filters) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        stripped = Path(scratch, "stripped")
        for name, source in sorted(files.items()):
            run_step(["strip", "-o", str(stripped), str(source)])
            stripped.chmod(0o755)
            archive.add(stripped, name)


def _make(folder: Path, names: list[str]) -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        raise CompareError(f"{folder} holds something other than a bundle; name a new folder")
    libraries = _libfabric() | (_libfabric_cuda() if "suite" in names else {})
    programs, files = _build_parts(names)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps(programs), encoding="utf-8")
    _make_prefix(folder)
    shutil.copy(ROOT / "ci/bundle/run", folder)
    for name in RUNNER_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / "ci" / name, folder / name)
    files |= libraries
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            if source := PARTS[name].c_source:
                (program,) = programs[name]
                files[program] = _compile(source, folder, Path(scratch, program))
        _pack(files, folder / PACKED)
    size = sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder}: {size / 1e6:.1f} MB; {', '.join(['rankwire', *programs])}")
    if size >= MAX_BYTES:
        raise CompareError(f"a bundle must stay under {MAX_BYTES / 1e6:g} MB; name fewer parts")


def main(arguments: list[str]) -> int:
    """Returns the exit status."""
    description = "Makes a folder whose `run` runs the GPU tests on a machine without cargo."
    parser = argparse.ArgumentParser(prog="ci/gpu-bundle", description=description)
    parser.add_argument("folder", type=Path, metavar="DIR")
    known = ["rankwire", *PARTS]
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(known)} (default: all)")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(known):
        parser.error(f"no part {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    try:
        _make(options.folder, [name for name in PARTS if name in (options.parts or PARTS)])
    except (CompareError, OSError, subprocess.CalledProcessError) as error:
        print(f"ci/gpu-bundle: {error}", file=sys.stderr)
        return 1
    return 0
