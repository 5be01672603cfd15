"""Runs the Python blocks of the README and of each docs page, and checks their links."""

import pathlib
import re

import jax
import pytest

import jaxops
from flax_layers import linen, nnx
from tests.conftest import unoptimised

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RECIPES = ROOT / "docs/recipes.md"  # which test_recipes.py runs


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_blocks(page):
    namespace = {"__name__": __name__}
    # Standard promotion is what readers have, and what Optax needs.
    with jax.numpy_dtype_promotion("standard"), unoptimised():
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p != RECIPES], ids=lambda p: p.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [t for t in targets if not (page.parent / t).exists()] == []


@pytest.mark.parametrize("package", [jaxops, linen, nnx], ids=lambda p: p.__name__)
def test_the_reference_lists_every_public_name(package):
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(rf"^::: {package.__name__}\.(\w+)$", text, re.MULTILINE)
    assert sorted(listed) == sorted(package.__all__)
