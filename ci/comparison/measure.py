"""Runs a suite's contenders in turn, round after round."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .results import Results, Role, Row
from .suites import Contender

# The shell is process 1, so that the launcher gets signals as it would anywhere else.
NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
NAMESPACE += ["sh", "-c", '"$@"; exit $?', "sh"]


@dataclass(frozen=True)
class Run:
    """How one start of a contender ended."""

    figures: dict[Row, float]
    failure: str | None
    errors: str


def isolation() -> list[str]:
    """A command prefix that gives a run its own pid namespace, where that is allowed."""
    if shutil.which("unshare") is None:
        return []
    probe = subprocess.run([*NAMESPACE, "true"], capture_output=True, check=False)
    return NAMESPACE if probe.returncode == 0 else []


def run_once(contender: Contender, prefix: list[str], timeout: float) -> Run:
    """Runs in a session of its own, since launchers signal whole process groups."""
    with tempfile.TemporaryDirectory(prefix="compare-", ignore_cleanup_errors=True) as scratch:
        # Files, because a rank that outlives its launcher would hold a pipe open.
        output, errors = Path(scratch, "stdout"), Path(scratch, "stderr")
        with output.open("w") as stdout, errors.open("w") as stderr:
            process = subprocess.Popen(
                prefix + contender.command,
                env=os.environ | contender.environment | {"TMPDIR": scratch},
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status = process.wait(timeout)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"no end within {timeout:g} s"
        finally:
            _stop(process)
        figures = contender.parse(output.read_text(errors="replace"))
        failure = failure or (None if figures else "no figures printed")
        return Run(figures, failure, errors.read_text(errors="replace"))


def _stop(process: "subprocess.Popen[bytes]") -> None:
    # SIGTERM first lets a launcher end the ranks that it put in other groups.
    for ending in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, ending)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)


def measure(
    contenders: list[Contender], rounds: int, prefix: list[str], timeout: float
) -> tuple[Results, list[Contender]]:
    """Returns the results, and the contenders that failed, which sit out the later rounds.

    A peer keeps the rows that it finished before failing. A failure of ours voids our figures.
    """
    results = Results(roles={contender.name: contender.role for contender in contenders})
    failed: list[Contender] = []
    for round_number in range(rounds):
        # Each round starts elsewhere, so that nobody always follows the same contender.
        start = round_number % len(contenders)
        for contender in contenders[start:] + contenders[:start]:
            if contender in failed or (contender.runs_once and round_number > 0):
                continue
            run = run_once(contender, prefix, timeout)
            for row, value in run.figures.items():
                results.add(row, contender.name, value)
            if run.failure:
                failed.append(contender)
                results.facts[f"{contender.name} failed"] = (
                    f"{run.failure} in round {round_number + 1}"
                )
                print(f"{contender.name}: {run.failure}\n{run.errors[-600:]}", file=sys.stderr)
    for contender in failed:
        if contender.role is not Role.PEER:
            for by_contender in results.samples.values():
                by_contender.pop(contender.name, None)
    return results, failed
