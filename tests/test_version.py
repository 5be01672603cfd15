"""The package, its metadata and the changelog name one version."""

import re
import tomllib

import jaxops
from tests.conftest import ROOT


def test_the_version_is_the_same_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert jaxops.__version__ == project["version"] == newest
