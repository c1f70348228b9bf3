"""The manual's links, and its headline figures."""

import re
from pathlib import Path
from statistics import median

import pytest

from normfuse.tools.bench.results import Results

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_table_of_jobs_is_the_stored_result(page):
    text, names = re.sub(r" \([\d. to]+\)", "", prose(ROOT / page)), ("normfuse", "compile")
    for race in Results.load(ROOT / "docs/results/jobs.json").races:
        peaks = [format(race.figures[f"{name} peak, % of stock's"], ".0f") for name in names]
        speedups = [format(median(race.speedups(name)), ".2f") for name in names]
        assert f"| {' | '.join(peaks + speedups)} |" in text, race.name
