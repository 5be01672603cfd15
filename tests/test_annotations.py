"""What a type checker makes of code that uses jaxops."""

import re
import subprocess
import sys

import pytest

import jaxops
from flax_layers import linen, nnx
from tests.test_docs import PAGES, ROOT, blocks

pytestmark = pytest.mark.mypy
WHOLLY_TYPED = ("README", "index")
MISTAKES = {
    "jaxops.segment_max([1], [0], ties='last')": "ties",
    "jaxops.segment_sum([1], [0], implementation='cuda')": "implementation",
    "jaxops.segment_pool([1], [0], 'AVG')": "segment_pool",
    "jaxops.gather_reduce([1], [0], [0], 1, reduce='add')": "reduce",
    "jaxops.segment_quantile([1], [0], q=0.5, method='mid')": "method",
    "jaxops.Segments.from_keys([1], overflow='clip')": "overflow",
    "linen.SegmentPool(ties='last')": "ties",
    "nnx.SegmentPool(ties='last')": "ties",
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's messages for each page's Python blocks, and for the mistakes."""
    folder = tmp_path_factory.mktemp("pages")
    sources = {
        page.stem.replace("-", "_"): "\n".join(blocks(page)) for page in PAGES if blocks(page)
    }
    imports = ["import jaxops", "from flax_layers import linen, nnx"]
    sources["mistakes"] = "\n".join([*imports, *MISTAKES])
    for name, source in sources.items():
        (folder / f"page_{name}.py").write_text(source)
    options = ["--allow-untyped-defs", "--check-untyped-defs", "--ignore-missing-imports"]
    command = [sys.executable, "-m", "mypy", *options, str(folder)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return {name: re.findall(rf"page_{name}\.py:(\d+: error.*)", done.stdout) for name in sources}


def test_the_first_pages_pass(errors):
    assert [errors[name] for name in WHOLLY_TYPED] == [[], []]


def test_what_the_manual_passes_to_jaxops_is_accepted(errors):
    names = [*jaxops.__all__, *linen.__all__, *nnx.__all__]
    about_us = re.compile(rf'(to|of|for) "({"|".join(names)})"')
    found = [(page, error) for page in errors.keys() - {"mistakes"} for error in errors[page]]
    assert [(page, error) for page, error in found if about_us.search(error)] == []


def test_a_wrong_option_is_caught(errors):
    for error, word in zip(errors["mistakes"], MISTAKES.values(), strict=True):
        assert word in error and "Literal" in error
