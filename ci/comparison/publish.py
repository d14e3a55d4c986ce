"""Puts measured suites into the performance page.

A suite's part of the page lies between `<!-- compare:NAME -->` and `<!-- /compare:NAME -->`.
A page without these markers gets them at its end.
"""

import os
from pathlib import Path

from . import CompareError, bands, plot, tables
from .results import Results
from .suites import SUITES


def replace_section(page: str, name: str, body: str) -> str:
    """Returns `page` with `body` between the markers of suite `name`."""
    opening, closing = f"<!-- compare:{name} -->", f"<!-- /compare:{name} -->"
    if opening not in page and closing not in page:
        page = f"{page.rstrip()}\n\n## {SUITES[name].title}\n\n{opening}{closing}\n"
    before, _, rest = page.partition(opening)
    if page.count(opening) != 1 or page.count(closing) != 1 or closing not in rest:
        raise CompareError(f"the page needs one {opening} followed by one {closing}")
    return f"{before}{opening}\n{body}\n{closing}{rest.partition(closing)[2]}"


def publish(names: list[str], folder: Path, page_path: Path) -> None:
    """Draws each suite's plot beside its CSV in `folder`, and rewrites its table.

    The headline plot shows every suite in `folder`, named or not.
    """
    page = page_path.read_text(encoding="utf-8") if page_path.exists() else "# Performance\n"
    link = Path(os.path.relpath(folder, page_path.parent))
    for name in names:
        suite, results = SUITES[name], Results.read(folder / f"{name}.csv")
        if not suite.has_bands:
            table = tables.markdown(results, suite.reference)
            summary = tables.summary(results, suite.not_in_mean)
        else:
            table = tables.as_markdown(bands.table(results, tables.marked_ratio))
            summary = bands.summary(results)
        (folder / f"{name}.svg").write_text(plot.draw(suite, results), encoding="utf-8")
        facts = "; ".join(f"{subject}: {fact}" for subject, fact in results.facts.items())
        paragraphs = [
            f"![{suite.title}]({link / name}.svg)",
            table,
            f"{summary}.",
            f"From `ci/compare --suites {name}` ([every round]({link / name}.csv)). {facts}.",
        ]
        page = replace_section(page, name, "\n\n".join(paragraphs))
    measured = {n: Results.read(path) for n in SUITES if (path := folder / f"{n}.csv").exists()}
    (folder / "headline.svg").write_text(plot.headline(measured), encoding="utf-8")
    page_path.parent.mkdir(parents=True, exist_ok=True)
    page_path.write_text(page, encoding="utf-8")
