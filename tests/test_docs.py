"""The manual's links, and the paths that it and the source name, lead somewhere."""

import re

import pytest
from paths import ROOT

from allotrace.trace.arrow.schema import file_schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = ("allotrace", "replay", "viewer", "tests", "benchmarks", "tools")
REPOSITORY_PATH = re.compile(rf"(?<![\w./~-])(?:{'|'.join(SOURCE_FOLDERS)}|docs|\.ci)/[\w./*-]*[\w/*]")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them of headings."""
    found = set()
    for title in re.findall(r"^#+ (.+)", prose(page), re.M):
        slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        found.add(next(name for name in (slug, *(f"{slug}-{n}" for n in range(1, 99))) if name not in found))
    return found


def links(page):
    """Each relative link's file and anchor."""
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def is_broken(file, anchor):
    return not file.exists() or (anchor != "" and anchor not in anchors(file))


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if is_broken(*link)] == []


@each_page
def test_paths_in_the_repository_exist(page):
    assert [path for path in REPOSITORY_PATH.findall(page.read_text()) if not any(ROOT.glob(path))] == []


@each_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^    )make ([\w-]+)", page.read_text(), re.M)) <= set(targets)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_the_source_names_only_pages_that_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    files = [file for file in files if file.suffix in (".py", ".cpp", ".hpp", ".cu")]
    named = [(file, page) for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())]
    assert named and [(file, page) for file, page in named if not (ROOT / page).exists()] == []


def test_every_column_of_the_file_is_described():
    page = (ROOT / "docs/reference/trace-format.md").read_text()
    assert [name for name in file_schema().names if f"`{name}`" not in page] == []
