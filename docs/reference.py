"""Writes api.md from the signatures and docstrings of `jaxops`."""

import ast
import inspect
import pathlib
import re
import textwrap
from typing import Any

import jaxops

HEADER = """# API reference

`python docs/reference.py` writes this page from the docstrings. The rules that all segment ops
share are in [Segment ops](segment-ops.md), and the layers in [Flax layers](layers.md).
"""


def reference() -> str:
    sections = [HEADER, " ·\n".join(f"[{name}](#{name.lower()})" for name in jaxops.__all__) + "\n"]
    for name in jaxops.__all__:
        member = getattr(jaxops, name)
        sections.append(f"## {name}\n\n{_entry(name, member)}")
        if inspect.isclass(member):
            methods = [method for method in vars(member) if method.startswith("from_")]
            sections += [_entry(f"{name}.{method}", getattr(member, method)) for method in methods]
    return "\n".join(sections)


def _entry(name: str, member: Any) -> str:
    text = _markdown(inspect.getdoc(member) or "")
    if inspect.isclass(member):
        return text
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(member))).body[0]
    for argument in definition.args.args + definition.args.kwonlyargs:
        argument.annotation = None
    call = f"{name}({ast.unparse(definition.args).removeprefix('cls, ')})"
    return f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```\n\n{text}"


def _markdown(docstring: str) -> str:
    """Turns the sections of a Google docstring into lists, sentences and code blocks."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).rstrip()
        if title == "Examples":
            return f"```pycon\n{body}\n```\n"
        if title == "Returns":
            return f"Returns {body[0].lower()}{body[1:]}\n"
        item = r"- Raises `\1`:" if title == "Raises" else r"- `\1`:"
        return re.sub(r"^(\w+):", item, body, flags=re.MULTILINE).replace("\n    ", "\n  ") + "\n"

    return re.sub(
        r"^(\w+):\n((?:    .*\n|\n(?=    ))+)", section, docstring + "\n", flags=re.MULTILINE
    )


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(reference())
