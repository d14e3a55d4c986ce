"""Lays results out as tables, for the terminal and for the docs."""

import math

from .results import LIMIT, OURS, Results, Role, Row

MISSING = "-"


def size_label(size: int) -> str:
    for shift, unit in [(20, "MiB"), (10, "KiB")]:
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def row_label(row: Row) -> str:
    # For `match`, the size column counts pending receives.
    size = f"{row.size:,}" if row.test == "match" else size_label(row.size)
    return f"{row.test} {size}"


def unit_label(unit: str) -> str:
    return {"us": "µs", "Mmsg/s": "M messages/s"}.get(unit, unit)


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return MISSING
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def ratio_label(ratio: float | None) -> str:
    """Rounded down, so that a narrow loss never reads as level."""
    return MISSING if ratio is None else f"{math.floor(ratio * 100 + 1e-9) / 100:.2f}"


def marked_ratio(ratio: float | None) -> str:
    """For the docs, where a loss is in bold."""
    return f"**{ratio_label(ratio)}**" if ratio and ratio < 1 else ratio_label(ratio)


def as_text(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def as_markdown(table: list[list[str]]) -> str:
    head, *body = table
    rule = ["---"] + ["--:"] * (len(head) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, rule, *body])


def _ratios(results: Results, row: Row, reference: str | None) -> list[float | None]:
    others = [results.best_peer(row)] + ([reference] if reference else [])
    return [results.ratio(row, other) for other in others]


def _ratio_heads(reference: str | None) -> list[str]:
    return ["ratio"] + ([f"ratio to {reference}"] if reference else [])


def _limit_heads(results: Results) -> list[str]:
    return [LIMIT, "of limit"] if LIMIT in results.roles else []


def _limit_cells(results: Results, row: Row) -> list[str]:
    share = results.share_of_limit(row)
    cells = [figure(results.limit(row)), MISSING if share is None else f"{share:.0%}"]
    return cells if LIMIT in results.roles else []


def summary(results: Results, left_out: tuple[str, ...]) -> str:
    """The suite in one sentence."""
    rows = f", without {' and '.join(left_out)}" if left_out else ""
    mean = ratio_label(results.geometric_mean(left_out))
    return f"Geometric mean of the ratios to the best peer{rows}: {mean}"


def compact(results: Results, reference: str | None) -> str:
    """Ourselves beside the best peer of each row."""
    variants = results.named(Role.VARIANT)
    head = ["row", "unit", OURS, "peer", *_ratio_heads(reference), *_limit_heads(results)]
    table = [[*head, *variants, "best peer"]]
    for row in results.rows():
        best = results.best_peer(row)
        table.append(
            [row_label(row), row.unit, figure(results.median(row, OURS))]
            + [figure(results.median(row, best) if best else None)]
            + [ratio_label(ratio) for ratio in _ratios(results, row, reference)]
            + _limit_cells(results, row)
            + [figure(results.median(row, name)) for name in variants]
            + [best or MISSING]
        )
    return as_text(table)


def markdown(results: Results, reference: str | None) -> str:
    """Every contender on every row. Ratios below 1 are in bold."""
    others = results.named(Role.PEER) + results.named(Role.VARIANT)
    table = [["row", *_ratio_heads(reference), OURS, *_limit_heads(results), *others]]
    for row in results.rows():
        ratios = map(marked_ratio, _ratios(results, row, reference))
        ours, *theirs = [figure(results.median(row, name)) for name in [OURS, *others]]
        figures = [ours, *_limit_cells(results, row), *theirs]
        table.append([f"{row_label(row)}, {unit_label(row.unit)}", *ratios, *figures])
    return as_markdown(table)
