"""The plugin reference describes every name that a backend may use, and the tutorial lists every hook."""

import dataclasses
import re
from pathlib import Path

from lowerkit import plugin, testing
from lowerkit.backends import hookspecs

DOCS = Path(__file__).parents[2] / "docs"


def names_that_head_rows(page):
    """Return the names in the first column of the page's tables."""
    cells = re.findall(r"^\| (`.*?) \|", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(\w+)", cell)}


def test_the_reference_has_a_row_for_each_public_name_and_for_no_other():
    optional_fields = {field.name for field in dataclasses.fields(plugin.Compiled)} - {"payload"}
    assert names_that_head_rows("plugin-api.md") == {*plugin.__all__, *testing.__all__, *optional_fields}


def test_the_tutorial_has_a_row_for_each_hook():
    listed = {name for name in names_that_head_rows("backends.md") if name.startswith("lowerkit_")}
    assert listed == {name for name in vars(hookspecs) if name.startswith("lowerkit_")}
