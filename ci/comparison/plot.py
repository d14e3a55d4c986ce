"""Draws results as SVG: a suite's curves and ratios, and the ratios of all suites at a glance."""

import math
from collections.abc import Callable
from html import escape

from . import bands
from .results import OURS, Results, Role
from .suites import SUITES, Suite
from .tables import ratio_label, row_label, size_label, unit_label

WIDTH, HEIGHT = 1080, 370
TOP, BOTTOM, PANEL_WIDTH = 62, 300, 290
OUR_COLOUR, LOSS_COLOUR, GRID_COLOUR = "#0072b2", "#d55e00", "#dddddd"
PEER_COLOURS = ["#e69f00", "#009e73", "#cc79a7", "#666666"]
IMB_CURVES = {
    "IMB-MPI1": ["pingpong", "exchange", "allreduce"],
    "IMB-NBC": ["ibcast", "ialltoall", "iallreduce"],
    "IMB-RMA": ["unidir_put", "unidir_get", "accumulate"],
}


def _text(x: float, y: float, words: str, anchor: str = "middle", size: int = 11) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}"'
    return f"<text {place}>{escape(words)}</text>"


def _line(points: list[tuple[float, float]], colour: str, width: float = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _log_scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    span = math.log(high / low) or 1
    return lambda value: start + (end - start) * math.log(value / low) / span


def _curves(results: Results, test: str, left: int, colours: dict[str, str]) -> list[str]:
    rows = [row for row in results.rows() if row.test == test and row.size > 0]
    curves = {
        name: [(row.size, value) for row in rows if (value := results.median(row, name))]
        for name in colours
    }
    values = [value for curve in curves.values() for _, value in curve]
    if not values:
        return []
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    x = _log_scale(rows[0].size, rows[-1].size, left, left + PANEL_WIDTH)
    y = _log_scale(10.0**low, 10.0**high, BOTTOM, TOP)
    better = "higher" if rows[0].unit.endswith("/s") else "lower"
    heading = f"{test}, {unit_label(rows[0].unit)} ({better} is better)"
    parts = [_text(left + PANEL_WIDTH / 2, TOP - 14, heading, size=13)]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(_line([(left, y(tick)), (left + PANEL_WIDTH, y(tick))], GRID_COLOUR))
        parts.append(_text(left - 6, y(tick) + 4, f"{tick:,.7g}", "end"))
    for index, row in enumerate(rows[:: 1 + len(rows) // 12]):
        parts.append(_line([(x(row.size), TOP), (x(row.size), BOTTOM)], GRID_COLOUR))
        parts.append(_text(x(row.size), BOTTOM + 15 + index % 2 * 12, size_label(row.size)))
    for name, curve in reversed(curves.items()):
        points = [(x(size), y(value)) for size, value in curve]
        parts.append(_line(points, colours[name], 3 if name == OURS else 1.5))
    return parts


def _ratio_bars(results: Results, left: int, right: int) -> list[str]:
    ratios = results.ratios()
    if not ratios:
        return []
    x = _log_scale(min(0.5, *ratios.values()), max(2, *ratios.values()), left, right)
    step = (BOTTOM + 20 - TOP) / len(ratios)
    parts = [_text((left + right) / 2 - 30, TOP - 14, "ratio to the best peer", size=13)]
    for index, (row, ratio) in enumerate(ratios.items()):
        y = TOP + step * (index + 0.5)
        colour = LOSS_COLOUR if ratio < 1 else OUR_COLOUR
        parts.append(_line([(x(1), y), (x(ratio), y)], colour, 11))
        parts.append(_text(left - 6, y + 4, row_label(row), "end"))
        parts.append(_text(x(max(ratio, 1)) + 4, y + 4, ratio_label(ratio), "start"))
    return [*parts, _line([(x(1), TOP), (x(1), BOTTOM + 20)], "black")]


def _picture(width: int, height: int, title: str, parts: list[str]) -> str:
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"',
        ' font-family="sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(width / 2, 22, title, size=16),
    ]
    return "\n".join([*frame, *parts, "</svg>", ""])


def draw(suite: Suite, results: Results) -> str:
    """Three of the sweep's tests against size, or two of the yardstick's and each row's ratio."""
    colours = {OURS: OUR_COLOUR} | {
        name: PEER_COLOURS[index % len(PEER_COLOURS)]
        for index, name in enumerate(results.named(Role.PEER))
    }
    tests = ["pingpong", "stream", "allreduce"] if suite.has_bands else ["latency", "bandwidth"]
    tests = ["put", "get"] if "put" in suite.tests else tests
    tests = ["halo/device", "faces/device", "bcast/device"] if suite.is_solver else tests
    tests = ["write/blocks", "sync/blocks", "read/blocks"] if suite.is_files else tests
    tests = IMB_CURVES.get(suite.imb or "", tests)
    parts = []
    for index, test in enumerate(tests):
        parts += _curves(results, test, 60 + 360 * index, colours)
    if not suite.has_bands:
        parts += _ratio_bars(results, 860, WIDTH - 45)
    for index, (name, colour) in enumerate(colours.items()):
        x, y = 60 + index * 180, HEIGHT - 18
        parts += [_line([(x, y), (x + 22, y)], colour, 3), _text(x + 28, y + 4, name, "start")]
    return _picture(WIDTH, HEIGHT, suite.title, parts)


def _dots(suite: Suite, results: Results) -> list[float]:
    if not suite.has_bands:
        return list(results.ratios(suite.not_in_mean).values())
    return list(bands.cells(results).values())


def headline(suites: dict[str, Results]) -> str:
    """A line for each suite, with a dot for each row in its mean, or each band of the sweep."""
    ratios = {name: dots for name in suites if (dots := _dots(SUITES[name], suites[name]))}
    every = [ratio for dots in ratios.values() for ratio in dots]
    low, high = min([0.5, *every]) / 1.1, max([2, *every]) * 1.1
    width, left, right, step = 860, 300, 780, 34
    x, bottom = _log_scale(low, high, left, right), TOP + step * len(ratios)
    parts = [_text(width - 12, TOP - 8, "geometric mean", "end")]
    for tick in (digit * 10.0**power for power in range(-2, 5) for digit in (1, 3)):
        if low <= tick <= high:
            colour = "black" if tick == 1 else GRID_COLOUR
            parts.append(_line([(x(tick), TOP), (x(tick), bottom)], colour))
            parts.append(_text(x(tick), bottom + 16, f"{tick:g}x"))
    for index, (name, dots) in enumerate(ratios.items()):
        y, mean = TOP + step * (index + 0.5), suites[name].geometric_mean(SUITES[name].not_in_mean)
        parts.append(_text(left - 10, y + 4, SUITES[name].title, "end", 12))
        parts.append(_text(width - 12, y + 5, ratio_label(mean), "end", 14))
        for ratio in dots:
            paint = f'fill="{LOSS_COLOUR if ratio < 1 else OUR_COLOUR}" fill-opacity="0.6"'
            parts.append(f'<circle cx="{x(ratio):.1f}" cy="{y:.1f}" r="5" {paint}/>')
    title = "Speed over the best peer, with a dot for each test and size"
    return _picture(width, bottom + 30, title, parts)
