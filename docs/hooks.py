"""Lets MkDocs build pages and docstrings that are written to be read in the repository."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Make the README the home page, and copy in as text each file outside docs/ that a page links to."""
    readme = File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md"))
    files.append(readme)

    def relink(page: File) -> str:
        def target(link: re.Match[str]) -> str:
            path = (Path(page.abs_src_path).parent / link[0]).resolve()
            if path == ROOT / "README.md":
                uri = readme.src_uri
            elif path.is_relative_to(ROOT / "docs"):
                uri = path.relative_to(ROOT / "docs").as_posix()
            elif path.is_file():
                uri = f"repository/{path.relative_to(ROOT).as_posix()}.txt"
                if not files.get_file_from_path(uri):
                    files.append(File.generated(config, uri, abs_src_path=str(path)))
            else:
                return link[0]  # for MkDocs to report
            return "../" * page.src_uri.count("/") + uri

        # Odd parts are code, in which `a[i](x)` is no link.
        parts = re.split(r"(```.*?```|`[^`]*`)", page.content_string, flags=re.DOTALL)
        return "".join(part if index % 2 else LINK.sub(target, part) for index, part in enumerate(parts))

    for page in files.documentation_pages():
        page.content_string = relink(page)
    return files


class Docstrings(griffe.Extension):
    """Puts each doctest in a code block, and gives each name in an entry such as `seed, alg: ...` its own entry."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = SHARED_ENTRY.sub(
                lambda entry: "\n".join(f"    {name}: {entry[2]}" for name in entry[1].split(", ")), text
            )
