"""The manual's tables are whole, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_row_has_as_many_cells_as_its_header(page):
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        header, *rows = table.replace(r"\|", "").splitlines()
        assert [row for row in rows if row.count("|") != header.count("|")] == []


@each_page
def test_every_link_within_the_project_has_its_target(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
