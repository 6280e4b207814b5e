import re

import pytest

from tests.release.pages import MANUAL, README, ROOT, prose


def links(text):
    return re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", text))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    assert [link for link in links(prose(page)) if "://" not in link and not resolves(link, page)] == []


def test_the_readme_lists_each_page_once():
    table = prose(README).partition("\n## Documentation\n")[2]
    assert sorted(links(table)) == sorted(f"docs/{page.name}" for page in MANUAL)
