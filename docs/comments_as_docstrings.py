"""An extension of Griffe, with which the site shows the comment above a field or a constant as its description."""

from itertools import takewhile
from typing import Any

import griffe
from mkdocs.plugins import get_plugin_logger

log = get_plugin_logger(__name__)


class CommentsAsDocstrings(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_context: Any) -> None:
        """Give the attribute the comment that stands directly above it."""
        lines_above = [line.strip() for line in attr.module.lines[: attr.lineno - 1]]
        comment = list(takewhile(lambda line: line.startswith("#"), reversed(lines_above)))
        if comment and not attr.docstring:
            attr.docstring = griffe.Docstring("\n".join(line.lstrip("# ") for line in reversed(comment)), parent=attr)

    def on_package(self, *, pkg: griffe.Module, **_context: Any) -> None:
        """Fail the strict build if a public name, or a field of `Compiled`, would have no description."""
        modules = [pkg, pkg["plugin"], pkg["tasks"], pkg["tasks.recipe"], pkg["testing"]]
        names = [module[str(name)] for module in modules for name in module.exports]
        for item in (*names, *pkg["plugin.Compiled"].attributes.values()):
            if not item.docstring:
                log.warning("%s has neither a docstring nor a comment above it", item.path)
