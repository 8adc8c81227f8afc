"""The manual's links, its word limits, and that it explains what the commands print."""

import re
from functools import cache

import pytest
import yaml

from api import VERSION, kinds
from api.reasons import CURES
from api.v1alpha1.spec import Spec
from controller.node.transitions import ANY_PHASE
from hack.lab.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
ONE_SITTING = [ROOT / "docs/first-policy.md", *ROOT.glob("docs/recipes/*.md"), *ROOT.glob("docs/runbooks/*.md")]


def named(pages):
    return pytest.mark.parametrize("page", sorted(pages), ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@cache
def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def target(link, page):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def is_broken(link, page):
    anchor = link.partition("#")[2]
    return not target(link, page).exists() or (anchor and anchor not in anchors(target(link, page)))


@named(PAGES)
def test_every_link_leads_to_its_page_and_heading(page):
    assert [link for link in links(page) if is_broken(link, page)] == []


def test_so_does_every_page_that_code_or_a_manifest_names():
    folders = ("api", "config", "controller", "hack", "tests")
    files = [file for folder in folders for kind in ("py", "yaml") for file in (ROOT / folder).rglob(f"*.{kind}")]
    found = {link for file in files for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert found and [link for link in found if is_broken(link, ROOT / "README.md")] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {target(link, readme) for link in links(readme)} == set()


@named(ONE_SITTING)
def test_a_first_policy_a_recipe_or_a_runbook_has_under_1000_words(page):
    assert len([word for word in page.read_text().split() if re.search(r"\w", word)]) < 1000


def test_every_whole_policy_in_the_manual_is_valid():
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    policies = [each for block in blocks for each in yaml.safe_load_all(block) if each.get("kind") == kinds.POLICY.name]
    assert len([Spec.model_validate(policy["spec"]) for policy in policies]) > 5


def test_every_command_installs_this_version():
    assert {tag for page in PAGES for tag in re.findall(r"/kmod-operator:([\d.]+)", page.read_text())} == {VERSION}


def test_the_concepts_explain_every_phase():
    table = (ROOT / "docs/concepts.md").read_text().partition("## A node's phases")[2]
    explained = {
        name for row in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(\w+)`", row)
    }
    assert explained == {"Queued", "Unknown", *(phase.__name__ for phase in ANY_PHASE)}


@named([ROOT / "docs/first-policy.md", *ROOT.glob("docs/runbooks/*.md")])
def test_every_reason_that_a_table_sends_the_reader_by_exists(page):
    first_cells = re.findall(r"^\| (.*?) \|", page.read_text(), re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"`((?:[A-Z][a-z]+){2,})`", cell)} <= CURES.keys()
