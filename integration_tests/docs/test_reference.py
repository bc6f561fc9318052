"""The reference pages show every public name and every hook. `nox -s site` checks that each has a description."""

import re
from pathlib import Path

import lowerkit
from lowerkit import plugin, tasks, testing
from lowerkit.backends import hookspecs
from lowerkit.tasks import recipe

DOCS = Path(__file__).parents[2] / "docs"


def names_shown(page, module):
    """Return the module's names whose docstrings the site puts on the page."""
    pattern = rf"^::: {re.escape(module.__name__)}\.(\w+)$"
    return sorted(re.findall(pattern, (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE))


def test_the_reference_shows_each_public_name_and_no_other():
    assert names_shown("api.md", lowerkit) == sorted(lowerkit.__all__)
    for module in (plugin, tasks, recipe, testing):
        assert names_shown("plugin-api.md", module) == sorted(module.__all__)


def test_the_reference_shows_each_hook():
    hooks = sorted(name for name in vars(hookspecs) if name.startswith("lowerkit_"))
    assert names_shown("plugin-api.md", hookspecs) == hooks
