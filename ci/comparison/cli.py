"""The command line of `ci/compare`."""

import argparse
import datetime
import os
import platform
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from . import CompareError, bands, machine, tables
from .measure import isolation, measure
from .peers import PACKAGES, Peers, run_step
from .publish import publish
from .results import Results, Role
from .suites import (
    SUITES,
    Contender,
    Suite,
    file_contenders,
    imb_contenders,
    select,
    solver_contenders,
    sweep_contenders,
    yardstick_contenders,
)

ROOT = Path(__file__).resolve().parents[2]
DESCRIPTION = """Compares rankwire with MPICH, Open MPI and Intel MPI: on host memory with
ci/comparison/sweep.c and the Intel MPI Benchmarks, and on a GPU with ci/comparison/yardstick.c.
`measure` writes one CSV per suite; `publish` turns the CSVs into the docs' tables and plots.
With neither, does both."""
SWEEP_FLAGS = {
    "--sizes": "such as 8,100,4K-1M (default: 8-4M)",
    "--variants": "of plain,touched,alloc,alloc-touched,derived; or the solver's memories",
    "--row-ms": "milliseconds for a row (default: 4)",
    "--buffer": "rows that need more bytes on a rank are left out (default: 16M)",
}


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
    add("--tests", type=lambda text: text.split(","), help="the sweep also takes patterns")
    add("--prefix", metavar="DIR", help="ours, from ci/dist, or `none` (default: make one)")
    add("--only", metavar="NAMES", help="contenders to run, such as rankwire,open-mpi-ucx,ours-*")
    add("--rounds", type=_count, default=3, help="runs of each contender (default: 3)")
    add("--timeout", type=_count, help="seconds for one run (default: 90 on a GPU, else 300)")
    add("--no-variants", action="store_true", help="skip the columns that only we have")
    add("--no-namespace", action="store_true", help="do not give runs a pid namespace")
    for name in PACKAGES:
        add(f"--{name}", metavar="PREFIX", help="or `none` (default: install it)")
    if platform.machine() != "x86_64":
        parser.set_defaults(intel="none")
    add("--cache", type=Path, default=ROOT / "target/compare", help="for peers and programs")
    add("--results", type=Path, default=ROOT / "docs/performance", help="for CSVs and pages")
    add("--page", type=Path, default=ROOT / "docs/performance.md", help="the page of means")
    add = parser.add_argument_group("the sweep").add_argument
    add("--ranks", type=_count, help="in place of the suite's own number")
    add("--each-row", action="store_true", help="print every row as well as the bands")
    for flag, meaning in SWEEP_FLAGS.items():
        add(flag, dest=flag, metavar="VALUE", help=meaning)
    return parser


def _facts(
    ours: Path | None, entrants: list[Contender], rounds: int, gpu: str | None
) -> dict[str, str]:
    facts = {"CPU": machine.cpu()} | ({"GPU": gpu} if gpu else {})
    facts["kernel"] = platform.release()
    if ours:
        binary = ours / "bin/rankwire"
        facts["rankwire"] = run_step([str(binary), "--version"]).strip().removeprefix("rankwire ")
    for contender in entrants:
        facts |= contender.versions
    tuning = ("RANKWIRE_", "FI_", "UCX_", "OMPI_MCA_", "MPIR_CVAR_", "I_MPI_")
    if inherited := [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(tuning)]:
        facts["environment"] = " ".join(inherited)
    today = datetime.datetime.now(datetime.UTC).date()
    return facts | {"rounds": str(rounds), "date": today.isoformat()}


def _suites(options: argparse.Namespace, gpu: str | None) -> dict[str, Suite]:
    """Those that the user named, or else those that this machine can run."""
    suites = {}
    for name in options.suites or SUITES:
        suite, lack = SUITES[name], None
        if options.ranks and not suite.needs_gpu:
            suite = replace(suite, ranks=options.ranks)
        if suite.needs_gpu and not gpu:
            lack = "found no CUDA device"
        elif suite.imb and options.intel == "none":
            lack = "Intel MPI, which brings its program, is left out"
        elif suite.ranks > max(2, len(os.sched_getaffinity(0))):
            lack = f"found fewer than {suite.ranks} CPUs"
        if lack is None:
            suites[name] = suite
        elif options.suites or (options.ranks and not suite.needs_gpu):
            raise CompareError(f"{lack}, so cannot run the suite {name}")
    return suites


def _report(suite: Suite, results: Results, each_row: bool) -> str:
    if not suite.has_bands:
        parts = [tables.compact(results, suite.reference)]
        return "\n".join([*parts, tables.summary(results, suite.not_in_mean)])
    parts = [tables.as_text(bands.table(results))] if results.ratios() else []
    # The bands hold only what both we and a peer have run.
    if each_row or not parts or results.named(Role.VARIANT):
        parts.insert(0, tables.compact(results, None))
    return "\n".join([*parts, bands.summary(results)])


def _measure(options: argparse.Namespace) -> tuple[list[str], bool]:
    """Returns the suites measured, and whether every run of ours succeeded."""
    gpu = machine.gpu()
    suites = _suites(options, gpu)
    peers = Peers(options.cache, {name: getattr(options, name) for name in PACKAGES})
    prefix = [] if options.no_namespace else isolation()
    ours = peers.ours(options.prefix)
    given = vars(options)
    flags = [word for flag in SWEEP_FLAGS if given[flag] for word in (flag, given[flag])]
    lineups = {
        name: solver_contenders(suite, ours, peers, options.tests, given["--variants"])
        if suite.is_solver
        else file_contenders(suite, ours, peers)
        if suite.is_files
        else imb_contenders(suite, ours, peers, options.tests, given["--sizes"])
        if suite.imb
        else yardstick_contenders(name, ours, peers, options.tests)
        if suite.needs_gpu
        else sweep_contenders(suite, ours, peers, options.tests, flags)
        for name, suite in suites.items()
    }
    if options.only is not None:
        lineups = select(lineups, options.only.split(","))
    succeeded = True
    for name, entrants in lineups.items():
        suite, started = suites[name], time.monotonic()
        if options.no_variants:
            entrants = [
                c for c in entrants if c.role is not Role.VARIANT or c.name == suite.reference
            ]
        if not entrants:
            raise CompareError(f"these options leave nobody to run in the suite {name}")
        facts = _facts(ours, entrants, options.rounds, gpu if suite.needs_gpu else None)
        if suite.has_bands:
            facts |= {"ranks": str(suite.ranks)} | ({"options": " ".join(flags)} if flags else {})
        timeout = options.timeout or (90 if suite.needs_gpu else 300)
        results, failed = measure(entrants, options.rounds, prefix, timeout)
        results.facts = facts | results.facts
        results.write(options.results / f"{name}.csv")
        print(f"\n{suite.title} ({time.monotonic() - started:.0f} s)")
        print(_report(suite, results, options.each_row), flush=True)
        succeeded &= all(contender.role in (Role.PEER, Role.LIMIT) for contender in failed)
    return list(suites), succeeded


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
