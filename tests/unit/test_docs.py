"""What the manual points to exists."""

import re
from collections import Counter

import pytest

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.*)", prose(page)):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert not set(PAGES[1:]) - linked


def test_the_tests_that_back_the_support_tables_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", prose(ROOT / "docs/support.md"))
    missing = [(file, test) for file, test in named if f"\ndef {test}(" not in (ROOT / "tests" / file).read_text()]
    assert named and not missing


def test_each_row_of_the_support_tables_has_a_test_or_was_not_run():
    tables = re.findall(r"(?m)^\| --- .*\n((?:\|.*\n)+)", prose(ROOT / "docs/support.md"))
    rows = "".join(tables).splitlines()
    assert rows and not [row for row in rows if ".py::" not in row and "not run" not in row.lower()]
