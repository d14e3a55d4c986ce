"""Says how the Intel MPI Benchmarks are run, and reads their output."""

import contextlib
import re
from fnmatch import fnmatchcase

from . import CompareError
from .results import Row, positive

_COLLECTIVES = "bcast reduce allreduce gather scatter allgather allgatherv alltoall alltoallv"
_COLLECTIVES += " reduce_scatter barrier"
TESTS = {
    "IMB-MPI1": f"pingpong pingping sendrecv exchange {_COLLECTIVES}".split(),
    "IMB-NBC": [f"i{collective}_pure" for collective in _COLLECTIVES.split()],
    "IMB-RMA": ["unidir_put", "unidir_get", "bidir_put", "bidir_get", "accumulate", "fetch_and_op"],
}
# The first that a table has counts. A time has two decimals, which is coarse for small messages.
FIGURES = {"Mbytes/sec": "MB/s", "t_max[usec]": "us", "t[usec]": "us"}


def arguments(program: str, ranks: int, wanted: list[str] | None, sizes: str | None) -> list[str]:
    """The command line for the tests that match a pattern, at each power of two in `sizes`."""
    known = TESTS[program]
    tests = [test for test in known if any(fnmatchcase(test, it) for it in wanted or ["*"])]
    if not tests:
        raise CompareError(f"--tests: {program} has none of them, only {', '.join(known)}")
    ends = re.fullmatch(r"(\d+)([KM]?)-(\d+)([KM]?)", sizes or ("8-4M" if ranks == 2 else "8-1M"))
    if ends is None:
        raise CompareError(f"--sizes: {program} takes one range, such as 8-4M")
    low, high = (
        max(0, int(ends[at]).bit_length() - 1) + {"": 0, "K": 10, "M": 20}[ends[at + 1]]
        for at in (1, 3)
    )
    return ["-npmin", str(ranks), "-msglog", f"{low}:{high}", *tests]


def parse_output(output: str) -> dict[Row, float]:
    """The rows of every table, except those of empty messages."""
    figures: dict[Row, float] = {}
    test, columns = "", [""]
    for words in filter(None, map(str.split, output.lower().splitlines())):
        if words[:2] == ["#", "benchmarking"]:
            test = words[2].removesuffix("_pure")
        elif words == ["#", "mode:", "aggregate"]:
            test += "/aggregate"
        elif "#repetitions" in words:
            columns = words
        elif len(words) == len(columns):
            cells = dict(zip(columns, words))
            with contextlib.suppress(ValueError, StopIteration):
                column = next(name for name in FIGURES if name.lower() in cells)
                row = Row(test, int(cells.get("#bytes", 0)), FIGURES[column])
                if row.size > 0 or "#bytes" not in cells:
                    figures[row] = positive(cells[column.lower()])
    return figures
