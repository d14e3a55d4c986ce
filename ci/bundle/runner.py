"""Unpacks a bundle and runs its parts."""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from comparison.machine import gpu

from .parts import LIBFABRIC2, LIBFABRIC_CUDA, MANIFEST, PACKED, PARTS, PREFIX

EPILOG = """Words after `--` replace the parts' own arguments, such as a test filter.
With no part named, they are a command to run with the bundle's programs on the PATH."""
TIMED_OUT = 124
SHOWN_OF_A_FAILURE = 2500


def unpack(bundle: Path, home: Path) -> dict[str, str]:
    """Returns the environment in which the programs find each other."""
    with tarfile.open(bundle / PACKED) as archive:
        archive.extractall(home)
    rankwire = bundle / PREFIX / "bin/rankwire"
    (home / "rankwire").symlink_to(rankwire)
    environment = {"FI_TCP_IFACE": "lo"} | dict(os.environ)
    environment |= {"TEST_RANKWIRE": str(rankwire), "TEST_EXAMPLES": str(home)}
    for variable, name in [
        ("TEST_LIBFABRIC2", LIBFABRIC2),
        ("TEST_LIBFABRIC_CUDA", LIBFABRIC_CUDA),
    ]:
        if (home / name).exists():
            environment.setdefault(variable, str(home / name))
    libraries = [("LD_LIBRARY_PATH", path) for path in (home / LIBFABRIC2, bundle / PREFIX / "lib")]
    for variable, folder in [("PATH", home), *libraries]:
        environment[variable] = os.pathsep.join(filter(None, [str(folder), os.getenv(variable)]))
    return environment


def judge(status: int, output: str, is_test: bool) -> tuple[str, str]:
    """Returns `ok`, `skipped` or `FAILED`, and why."""
    if status == TIMED_OUT:
        return "FAILED", "timed out"
    counts = re.findall(
        r"^test result: \w+\. ((\d+) passed; \d+ failed; \d+ ignored)", output, re.M
    )
    if not is_test or not counts:
        return "FAILED" if status or is_test else "ok", f"exit status {status}"
    summary, passed = counts[-1]
    return "FAILED" if status else "ok" if int(passed) else "skipped", summary


def _run(command: list[str], seconds: int, log: Path, environment: dict[str, str]) -> int:
    # A file, because a rank that outlives its test would hold a pipe open.
    with log.open("w") as file:
        limited = ["timeout", "--kill-after=5", str(seconds), *command]
        with subprocess.Popen(
            limited, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        ) as process:
            try:
                return process.wait()
            finally:
                # `timeout` leads a group of its own, which an interrupt does not reach.
                process.terminate()


def run_parts(
    programs: dict[str, list[str]],
    arguments: list[str] | None,
    timeout: int | None,
    logs: Path,
    environment: dict[str, str],
) -> bool:
    """Runs every program whatever became of the others. Returns whether all is well."""
    lines, succeeded = [], True
    for name, its_programs in programs.items():
        part, verdicts = PARTS[name], set()
        for program in its_programs:
            launcher = ["rankwire", "run", "-n", "3"] if part.c_source else []
            command = [*launcher, program, *(part.arguments if arguments is None else arguments)]
            log, started = logs / f"{program}.log", time.monotonic()
            print(f"== {' '.join(command)}", flush=True)
            status = _run(command, timeout or part.timeout, log, environment)
            output = log.read_text(errors="replace")
            verdict, reason = judge(status, output, part.is_test)
            if not part.is_test:
                print(output)
            elif verdict == "FAILED":
                print(
                    re.sub(r"(?m)^test .* \.\.\. (ok|ignored)\n", "", output)[-SHOWN_OF_A_FAILURE:]
                )
            lines.append(f"{verdict:7} {time.monotonic() - started:4.0f} s  {program}: {reason}")
            verdicts.add(verdict)
        if verdicts == {"skipped"}:
            lines.append(f"FAILED          {name}: no test ran")
        succeeded &= "ok" in verdicts and "FAILED" not in verdicts
    print("== summary", *lines, sep="\n")
    return succeeded


def main(bundle: Path, words: list[str]) -> int:
    """Returns the exit status."""
    programs: dict[str, list[str]] = json.loads((bundle / MANIFEST).read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(description="Runs rankwire's GPU tests.", epilog=EPILOG)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(programs)} (default: all tests)")
    parser.add_argument("--timeout", type=int, help="seconds for each program")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the whole output here")
    own = words.index("--") if "--" in words else len(words)
    options, rest = parser.parse_args(words[:own]), words[own + 1 :] if "--" in words else None
    names = options.parts or [name for name in programs if PARTS[name].is_test]
    if unknown := [name for name in names if name not in programs]:
        parser.error(f"no part {', '.join(unknown)}; this bundle has: {', '.join(programs)}")
    if options.timeout is not None and options.timeout <= 0:
        parser.error("--timeout must be above 0")
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-bundle-") as home:
            environment = unpack(bundle, Path(home))
            if rest and not options.parts:
                return subprocess.run(rest, env=environment, check=False).returncode
            if not names:
                parser.error("this bundle was made without tests")
            if (device := gpu()) is None:
                sys.exit("run: found no CUDA device; these tests need an NVIDIA GPU and driver")
            print(device)
            logs = options.logs or Path(home)
            logs.mkdir(parents=True, exist_ok=True)
            chosen = {name: programs[name] for name in names}
            return 0 if run_parts(chosen, rest, options.timeout, logs, environment) else 1
    except OSError as error:
        sys.exit(f"run: {error}")
    except KeyboardInterrupt:
        return 130
