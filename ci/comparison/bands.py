"""Condenses the sweep's thousands of rows into a table of tests by bands of sizes."""

import math
from collections.abc import Callable
from statistics import geometric_mean

from . import tables
from .results import Results, Role, Row
from .tables import figure, ratio_label, row_label, size_label

BANDS = {f"to {size_label(limit)}": float(limit) for limit in (256, 8 << 10, 128 << 10)}
BANDS["larger"] = math.inf

Ratios = dict[Row, float]


def _test(row: Row) -> str:
    return row.test.partition("/")[0]


def _variant(row: Row) -> str:
    return row.test.partition("/")[2] or "plain"


def _band(row: Row) -> str:
    return next(band for band, limit in BANDS.items() if row.size <= limit)


def _grouped(ratios: Ratios, key: Callable[[Row], str]) -> dict[str, Ratios]:
    groups: dict[str, Ratios] = {}
    for row, ratio in ratios.items():
        groups.setdefault(key(row), {})[row] = ratio
    return groups


def _means(ratios: Ratios, key: Callable[[Row], str]) -> dict[str, float]:
    return {name: geometric_mean(its.values()) for name, its in _grouped(ratios, key).items()}


def cells(results: Results) -> dict[str, float]:
    """Our ratio to the best peer for each test and band, over all variants."""
    return _means(results.ratios(), lambda row: f"{_test(row)}, {_band(row)}")


def table(results: Results, label: Callable[[float | None], str] = ratio_label) -> list[list[str]]:
    """A line for each test, for each variant and for all rows. Its worst row ends each line."""
    ratios = results.ratios()
    groups = _grouped(ratios, _test) | _grouped(ratios, lambda row: f"all, {_variant(row)}")
    lines = [["test", *BANDS, "all sizes", "worst row"]]
    for name, its in (groups | {"all": ratios}).items() if ratios else []:
        means, worst = _means(its, _band), min(its, key=its.__getitem__)
        figures = [*map(means.get, BANDS), geometric_mean(its.values())]
        lines.append([name, *map(label, figures), f"{label(its[worst])} {row_label(worst)}"])
    return lines


def _thread_shares(results: Results) -> list[str]:
    rows = [Row(test, 8, "Mmsg/s") for test in ("threads", "processes")]
    shares = []
    for name in results.roles if set(rows) <= set(results.samples) else []:
        threads, processes = (results.median(row, name) for row in rows)
        if threads and processes:
            shares.append(f"{name} {threads / processes:.0%} of {figure(processes)} M messages/s")
    return shares


def summary(results: Results) -> str:
    """The suite in a few sentences."""
    sentences = [tables.summary(results, ())]
    if by_cell := cells(results):
        alone = [
            f"{peer} {ratio_label(geometric_mean(ratios))}"
            for peer in results.named(Role.PEER)
            if (ratios := [it for row in results.samples if (it := results.ratio(row, peer))])
        ]
        worst = min(by_cell, key=by_cell.__getitem__)
        sentences += [
            f"To each peer alone: {', '.join(alone)}",
            f"Lost bands: {sum(ratio < 1 for ratio in by_cell.values())} of {len(by_cell)}",
            f"Worst band: {ratio_label(by_cell[worst])} ({worst})",
        ]
    if shares := _thread_shares(results):
        sentences.append(f"Threads' rate as a share of processes': {', '.join(shares)}")
    return ". ".join(sentences)
