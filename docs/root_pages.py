"""Hooks for MkDocs, which add the pages at the repository's root to the site. Their links are checked there too."""

from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# By its name in the repository, this is each file's name in the site.
_NAMES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "LICENSE": "LICENSE",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the root's files."""
    for name, name_in_site in _NAMES.items():
        files.append(File.generated(config, name_in_site, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, **_context: Any) -> str:
    """Mend the links between the root and docs/, since the site has both in one folder."""
    return markdown.replace("](docs/", "](").replace("](../", "](")
