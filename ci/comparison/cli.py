"""The command line of `ci/compare`."""

import argparse
import datetime
import os
import platform
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

from . import CompareError, machine, tables
from .measure import isolation, measure
from .peers import PACKAGES, Mpi, Peers, run_step
from .publish import publish
from .results import TEST_ORDER, Role
from .suites import SUITES, Contender, contenders, select

ROOT = Path(__file__).resolve().parents[2]
DESCRIPTION = """Compares rankwire with MPICH and Open MPI on ci/comparison/yardstick.c.
`measure` writes one CSV per suite; `publish` turns the CSVs into the docs' tables and plots.
With neither, does both."""


def _list_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"`{name}` is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ci/compare", description=DESCRIPTION)
    add = parser.add_argument
    add("step", nargs="?", choices=["measure", "publish"])
    add("--suites", type=_list_of(SUITES), help=f"of {','.join(SUITES)} (default: all that can)")
    add("--tests", type=_list_of(TEST_ORDER), default=TEST_ORDER, help="default: all")
    add("--prefix", metavar="DIR", help="ours, from ci/dist, or `none` (default: make one)")
    add("--only", metavar="NAMES", help="contenders to run, such as rankwire,open-mpi-ucx,ours-*")
    add("--rounds", type=_count, default=3, help="runs of each contender (default: 3)")
    add("--timeout", type=_count, default=90, help="seconds for one run (default: 90)")
    add("--no-variants", action="store_true", help="skip the columns that only we have")
    add("--no-namespace", action="store_true", help="do not give runs a pid namespace")
    for name in PACKAGES:
        add(f"--{name}", metavar="PREFIX", help="or `none` (default: install from conda-forge)")
    add("--cache", type=Path, default=ROOT / "target/compare", help="for peers and yardsticks")
    add("--results", type=Path, default=ROOT / "docs/performance", help="for CSVs and plots")
    add("--page", type=Path, default=ROOT / "docs/performance.md", help="the page to rewrite")
    return parser


def _facts(
    ours: Mpi | None, entrants: list[Contender], rounds: int, gpu: str | None
) -> dict[str, str]:
    facts = {"CPU": machine.cpu()} | ({"GPU": gpu} if gpu else {})
    facts["kernel"] = platform.release()
    if ours:
        binary = ours.prefix / "bin/rankwire"
        facts["rankwire"] = run_step([str(binary), "--version"]).strip().removeprefix("rankwire ")
    for contender in entrants:
        facts |= contender.versions
    tuning = ("RANKWIRE_", "FI_", "UCX_", "OMPI_MCA_", "MPIR_CVAR_")
    if inherited := [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(tuning)]:
        facts["environment"] = " ".join(inherited)
    today = datetime.datetime.now(datetime.UTC).date()
    return facts | {"rounds": str(rounds), "date": today.isoformat()}


def _measure(options: argparse.Namespace) -> tuple[list[str], bool]:
    """Returns the suites measured, and whether every run of ours succeeded."""
    gpu = machine.gpu()
    possible = [name for name, suite in SUITES.items() if gpu or not suite.needs_gpu]
    names: list[str] = options.suites or possible
    if impossible := [name for name in names if name not in possible]:
        raise CompareError(f"found no CUDA device, which is needed for: {', '.join(impossible)}")
    peers = Peers(options.cache, {name: getattr(options, name) for name in PACKAGES})
    prefix = [] if options.no_namespace else isolation()
    ours = peers.ours(options.prefix)
    lineups = {name: contenders(name, ours, peers, options.tests) for name in names}
    if options.only is not None:
        lineups = select(lineups, options.only.split(","))
    succeeded = True
    for name, entrants in lineups.items():
        suite, started = SUITES[name], time.monotonic()
        if options.no_variants:
            entrants = [
                c for c in entrants if c.role is not Role.VARIANT or c.name == suite.reference
            ]
        if not entrants:
            raise CompareError(f"these options leave nobody to run in the suite {name}")
        facts = _facts(ours, entrants, options.rounds, gpu if suite.needs_gpu else None)
        results, failed = measure(entrants, options.rounds, prefix, options.timeout)
        results.facts = facts | results.facts
        results.write(options.results / f"{name}.csv")
        print(f"\n{suite.title} ({time.monotonic() - started:.0f} s)")
        print(tables.compact(results, suite.reference))
        print(tables.summary(results, suite.not_in_mean), flush=True)
        succeeded &= all(contender.role in (Role.PEER, Role.LIMIT) for contender in failed)
    return names, succeeded


def _run(options: argparse.Namespace) -> None:
    if options.step == "publish":
        names = options.suites or [n for n in SUITES if (options.results / f"{n}.csv").exists()]
        if not names:
            raise CompareError(f"no results in {options.results}; run `ci/compare measure` first")
    else:
        names, succeeded = _measure(options)
        if not succeeded:
            raise CompareError("a run of rankwire failed; its error is above")
    if options.step != "measure":
        publish(names, options.results, options.page)


def main(arguments: list[str]) -> int:
    """Returns the exit status."""
    try:
        _run(_parser().parse_args(arguments))
    except (CompareError, OSError) as error:
        print(f"ci/compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
