"""Runs the manual."""

import re
import runpy
from pathlib import Path

import pytest

import kernelyard as ky

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```.*?^```$", re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES[1:])],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, run_page):
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_settings_reference_is_current():
    assert runpy.run_path(ROOT / "docs/reference.py")["page"]() == (ROOT / "docs/settings.md").read_text(), (
        "run `make docs`"
    )


@pytest.mark.parametrize(
    "settings", re.findall(r"\| `([^`]+: [^`]+)` \|$", (ROOT / "docs/flower.md").read_text(), re.M)
)
def test_each_flower_strategy_has_sound_settings(settings, write):
    assert ky.load_settings(write("job.yaml", settings)) != ky.Settings()
