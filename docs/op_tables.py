"""Writes the table of ops on each backend's page, from its rules. `nox -s docs` runs it."""

import importlib
import re
from collections import defaultdict
from pathlib import Path

BACKENDS = ("xnnpack", "nxp", "coreml", "qnn")
# An op's kind is the name of the module that has its rule, but for these modules.
_KINDS = {"arithmetic": "activations", "slicing": "views"}
_TABLE = re.compile(r"(?<=<!-- ops -->\n).*(?=<!-- /ops -->)", re.DOTALL)


def page(backend: str) -> tuple[Path, str]:
    """Its path, and its text with the table up to date."""
    path = Path(__file__).with_name(f"{backend}.md")
    kinds = defaultdict(set)
    for op, function in importlib.import_module(f"lowerkit_{backend}.ops").rule.functions.items():
        module = function.__module__.rpartition(".")[2]
        if op.namespace == "aten":
            kinds[_KINDS.get(module, module)].add(op.overloadpacket.__name__)
    rows = [
        f"| {kind} | {', '.join(f'`{name}`' for name in sorted(names))} |\n" for kind, names in sorted(kinds.items())
    ]
    return path, _TABLE.sub("".join(["| Kind | ATen ops |\n|---|---|\n", *rows]), path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for path, text in map(page, BACKENDS):
        path.write_text(text, encoding="utf-8")
