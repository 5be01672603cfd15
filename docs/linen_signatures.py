"""Tells the site's builder what it cannot see in the layers' source."""

import ast

import griffe


class Layers(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        """Linen layers are dataclasses, whose fields are their arguments."""
        if cls.path.startswith("flax_layers.linen."):
            call = ast.parse(
                f"dataclasses.dataclass(kw_only={cls.name == 'SegmentLayer'})", mode="eval"
            )
            decorator = griffe.get_expression(call.body, cls.parent)
            cls.decorators.append(griffe.Decorator(decorator, lineno=None, endlineno=None))

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """A layer that sets `__doc__` has the docstring and the `__call__` of its first base."""
        if "__doc__" in cls.members:
            base = cls.resolved_bases[0]
            cls.docstring, cls.members["__call__"] = base.docstring, base.members["__call__"]
