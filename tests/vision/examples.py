"""Runs the example scripts, and imports them and the manual's code for tests of their parts."""

import ast
import importlib
import pathlib
import re
import subprocess
import sys
import types

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def import_example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


def definitions(page):
    """The imports, functions and classes of a page of the manual, without running its examples."""
    path = EXAMPLES.parent / "docs" / page
    tree = ast.parse("".join(re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text())))
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    tree.body = [node for node in tree.body if isinstance(node, kinds)]
    module = types.ModuleType(path.stem)
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def accuracy(output, label):
    return float(re.search(rf"{label}: ([\d.]+)%", output)[1])
