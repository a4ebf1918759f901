"""The manual's examples run, and its links lead somewhere."""

import doctest
import pkgutil
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

import rawa_accel
from scripts import api_reference

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "rawa_accel"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [each.name for each in pkgutil.walk_packages(rawa_accel.__path__, "rawa_accel.")]
EXTRAS = {"cupy", "cupyx", "dask", "distributed", "jax", "torch", "transformers"}


def get_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(get_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(get_examples(page)), {})


def has_examples(name):
    return ">>> " in Path(find_spec(name).origin).read_text("utf-8")


@pytest.mark.parametrize("name", list(filter(has_examples, ["rawa_accel", *MODULES])))
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        pytest.skip(f"{error.name} is not installed")
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in [*PAGES, ROOT / "CONTRIBUTING.md"]
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_architecture_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(named) > 30
    assert [name for name in named if not [*ROOT.glob(name), *PACKAGE.rglob(name)]] == []


def test_the_reference_is_current():
    current = api_reference.PAGE.read_text("utf-8") == api_reference.render_page()
    assert current, "Run: python -m scripts.api_reference"
