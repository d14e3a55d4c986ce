"""Puts each measured suite on a page of its own, and their means on the performance page.

The generated part of a page lies between `<!-- compare:NAME -->` and `<!-- /compare:NAME -->`.
A page without these markers gets them at its end.
"""

import os
from pathlib import Path

from . import CompareError, bands, plot, tables
from .results import Results
from .suites import SUITES


def replace_section(page: str, name: str, body: str) -> str:
    """Returns `page` with `body` between the markers of `name`."""
    opening, closing = f"<!-- compare:{name} -->", f"<!-- /compare:{name} -->"
    if opening not in page and closing not in page:
        page = f"{page.rstrip()}\n\n{opening}{closing}\n"
    before, _, rest = page.partition(opening)
    if page.count(opening) != 1 or page.count(closing) != 1 or closing not in rest:
        raise CompareError(f"the page needs one {opening} followed by one {closing}")
    return f"{before}{opening}\n{body}\n{closing}{rest.partition(closing)[2]}"


def _rewrite(path: Path, title: str, name: str, body: str) -> None:
    page = path.read_text(encoding="utf-8") if path.exists() else f"# {title}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(replace_section(page, name, body), encoding="utf-8")


def _suite_in_full(name: str, results: Results) -> str:
    suite = SUITES[name]
    if suite.has_bands:
        table = tables.as_markdown(bands.table(results, tables.marked_ratio))
        summary = bands.summary(results)
    else:
        table = tables.markdown(results, suite.reference)
        summary = tables.summary(results, suite.not_in_mean)
    facts = "; ".join(f"{subject}: {fact}" for subject, fact in results.facts.items())
    source = f"From `ci/compare --suites {name}` ([every round]({name}.csv)). {facts}."
    return "\n\n".join([f"![{suite.title}]({name}.svg)", table, f"{summary}.", source])


def _means(measured: dict[str, Results], link: Path) -> str:
    table = [["suite", "CPU", "mean", "worst row"]]
    for name, results in measured.items():
        suite = SUITES[name]
        if ratios := results.ratios(suite.not_in_mean):
            worst = min(ratios, key=ratios.__getitem__)
            cpu = results.facts.get("CPU", tables.MISSING).partition(",")[0]
            table.append(
                [
                    f"[{suite.title}]({link / name}.md)",
                    cpu.replace("(R)", "").removesuffix(" Processor"),
                    tables.marked_ratio(results.geometric_mean(suite.not_in_mean)),
                    f"{tables.marked_ratio(ratios[worst])} {tables.row_label(worst)}",
                ]
            )
    return tables.as_markdown(table)


def publish(names: list[str], folder: Path, page_path: Path) -> None:
    """Writes each suite's plot and page beside its CSV in `folder`.

    The table of means and the headline plot show every suite in `folder`, named or not.
    """
    for name in names:
        suite, results = SUITES[name], Results.read(folder / f"{name}.csv")
        (folder / f"{name}.svg").write_text(plot.draw(suite, results), encoding="utf-8")
        _rewrite(folder / f"{name}.md", suite.title, name, _suite_in_full(name, results))
    measured = {n: Results.read(path) for n in SUITES if (path := folder / f"{n}.csv").exists()}
    (folder / "headline.svg").write_text(plot.headline(measured), encoding="utf-8")
    link = Path(os.path.relpath(folder, page_path.parent))
    _rewrite(page_path, "Performance", "means", _means(measured, link))
