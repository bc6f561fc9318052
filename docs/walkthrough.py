"""Writes the listings of docs/walkthrough.md, by lowering the model on that page. `nox -s docs` runs it."""

import difflib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

PAGE = Path(__file__).with_suffix(".md")
EXAMPLE = PAGE.parent / "examples" / "small_model.py"
# A listing follows a comment that names it, as in `<!-- tidy -->`.
_LISTING = re.compile(r"(<!-- (\w+) -->\n```\w+\n).*?(```)", re.DOTALL)


def make_listings() -> dict[str, str]:
    """Return the model's source, what each step does to the graph, the report, and what `lowerkit inspect` prints."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments: str) -> str:
            environment = {**os.environ, "LOWERKIT_DUMP": folder}
            command = [sys.executable, *arguments]
            return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=PIPE, text=True).stdout

        report = run(str(EXAMPLE))
        listings = {
            "model": EXAMPLE.read_text(encoding="utf-8"),
            # The last digits of an error differ between CPUs.
            "report": re.sub(r"\d\.\de[-+]\d\d", "...", report[report.index("Ready") :]),
            "inspect": run("-m", "lowerkit", "inspect", "small.pte"),
        }
        before = ""
        for dump in sorted(Path(folder, "forward").iterdir()):
            step = dump.stem.partition("-")[2]
            text = dump.read_text(encoding="utf-8")
            # The origins stay the same, and would make the later listings too wide to read.
            graph = re.sub(r"(?<=\S)  # in .*", "", text)
            if step == "capture":
                listings[step] = text
            elif step == "placement":
                listings[step] = graph[graph.index("  delegate call") :]
            else:
                listings.setdefault(step, list_changed_lines(before, graph))
            before = graph
    return listings


def list_changed_lines(before: str, after: str) -> str:
    """Return the lines that a pass has removed and added, as a diff without context."""
    lines = difflib.ndiff(before.splitlines(keepends=True), after.splitlines(keepends=True))
    return "".join(line for line in lines if line.startswith(("-", "+")))


def make_page() -> str:
    """Return the text of the page with its listings up to date."""
    listings = make_listings()
    return _LISTING.sub(lambda found: found[1] + listings[found[2]] + found[3], PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(make_page(), encoding="utf-8")
