"""A suite's measurements, their ratios, and the CSV file that keeps them."""

import csv
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from . import CompareError

OURS = "rankwire"
LIMIT = "limit"
COLUMNS = ["test", "bytes", "unit", "contender", "role", "median", "rounds"]
YARDSTICK_TESTS = ["latency", "rate", "bandwidth", "strided", "allreduce"]
BENCH_TESTS = ["copy", "match"]
"""Only `rankwire bench` has these."""
ONE_SIDED_TESTS = ["put", "get", "accumulate", "fetch_and_op"]
"""Only the programs in C have these."""
TEST_ORDER = YARDSTICK_TESTS + BENCH_TESTS + ONE_SIDED_TESTS


class Role(Enum):
    """How a contender enters the ratios."""

    OURS = "ours"
    VARIANT = "variant"
    """Ourselves on a workload that the peers do not run."""
    PEER = "peer"
    LIMIT = "limit"
    """The hardware, with no message library."""


class Row(NamedTuple):
    """One figure of the yardstick or the sweep."""

    test: str
    size: int
    unit: str

    def speed(self, value: float) -> float:
        """Turns a value into one that is higher when faster."""
        return value if self.unit.endswith("/s") else 1 / value


@dataclass
class Results:
    """What one suite measured."""

    facts: dict[str, str] = field(default_factory=dict)
    """Hardware, versions and failures."""
    roles: dict[str, Role] = field(default_factory=dict)
    samples: dict[Row, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, row: Row, contender: str, value: float) -> None:
        self.samples.setdefault(row, {}).setdefault(contender, []).append(value)

    def rows(self) -> list[Row]:
        """By test and size. The sweep's tests stay in the order in which they ran."""
        seen = list(dict.fromkeys(row.test for row in self.samples))
        order = TEST_ORDER if set(seen) <= set(TEST_ORDER) else seen
        return sorted(self.samples, key=lambda row: (order.index(row.test), row))

    def named(self, role: Role) -> list[str]:
        return [name for name, its_role in self.roles.items() if its_role is role]

    def median(self, row: Row, contender: str) -> float | None:
        values = self.samples[row].get(contender)
        return statistics.median(values) if values else None

    def best_peer(self, row: Row) -> str | None:
        speeds = {
            name: row.speed(value)
            for name in self.named(Role.PEER)
            if (value := self.median(row, name))
        }
        return max(speeds, key=speeds.__getitem__, default=None)

    def ratio(self, row: Row, other: str | None) -> float | None:
        """Our speed over that of `other`: above 1 when we are faster."""
        ours, theirs = self.median(row, OURS), self.median(row, other) if other else None
        return row.speed(ours) / row.speed(theirs) if ours and theirs else None

    def limit(self, row: Row) -> float | None:
        """The bare program's best round, since noise only ever slows it."""
        return max(self.samples[row].get(LIMIT, []), key=row.speed, default=None)

    def share_of_limit(self, row: Row) -> float | None:
        """Our speed over the limit's."""
        ours, limit = self.median(row, OURS), self.limit(row)
        return row.speed(ours) / row.speed(limit) if ours and limit else None

    def ratios(self, left_out: Collection[str] = ()) -> dict[Row, float]:
        """Our ratios to the best peer, for the rows that have one and are of other tests."""
        rows = [row for row in self.rows() if row.test not in left_out]
        return {row: ratio for row in rows if (ratio := self.ratio(row, self.best_peer(row)))}

    def geometric_mean(self, left_out: Collection[str] = ()) -> float | None:
        ratios = self.ratios(left_out).values()
        return statistics.geometric_mean(ratios) if ratios else None

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            file.writelines(f"# {name}: {fact}\n" for name, fact in self.facts.items())
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(COLUMNS)
            for name, role in self.roles.items():
                for row in self.rows():
                    if values := self.samples[row].get(name):
                        rounds = " ".join(f"{value:g}" for value in values)
                        median = f"{statistics.median(values):g}"
                        writer.writerow([*row, name, role.value, median, rounds])

    @classmethod
    def read(cls, path: Path) -> "Results":
        results = cls()
        lines = path.read_text(encoding="utf-8").splitlines()
        for line in lines:
            if line.startswith("# "):
                name, _, fact = line[2:].partition(": ")
                results.facts[name] = fact
        records = list(csv.reader(line for line in lines if line and not line.startswith("#")))
        if records[:1] != [COLUMNS]:
            raise CompareError(f"{path} was not written by `ci/compare measure`")
        for record in records[1:]:
            try:
                test, size, unit, name, role, _, rounds = record
                results.roles[name] = Role(role)
                for value in rounds.split():
                    results.add(Row(test, int(size), unit), name, positive(value))
            except ValueError as error:
                raise CompareError(f"{path}: bad line `{','.join(record)}`: {error}") from error
        return results


def parse_output(output: str) -> dict[Row, float]:
    """Picks the figures out of a run's output, where libraries also log."""
    figures = {}
    for line in output.splitlines():
        try:
            # Open MPI ends its own notices with a NUL, which then starts the next line.
            test, _memory, size, value, unit = line.strip("\0 \t").split(",")
            figures[Row(test, int(size), unit)] = positive(value)
        except ValueError:
            continue
    return figures


def positive(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise ValueError(f"{text} is not a positive number")
    return value
