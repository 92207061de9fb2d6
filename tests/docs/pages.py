# SPDX-License-Identifier: Apache-2.0
"""The pages, and the examples in them. docs/testing.md describes the marks."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tap

RUN = ("sh", "console", "python", "c")
DATA = ("text", "yaml", "ini", "json", "fstab")
MARKS = ("not run", "needs", "before", "after", "within", "continues")

FENCE = re.compile(r"^( *)(```+|~~~+)(.*)\n((?s:.*?))^\1\2$", re.MULTILINE)
_DISPLAY = re.compile(r"^\.Bd -(?:literal|unfilled).*\n((?s:.*?))^\.Ed$|^\.Dl (.*\n)", re.MULTILINE)
_COMMENT = re.compile(r' *<!-- (.*) -->|\.\\" (.*)')
_ROFF = {"e": "\\", "-": "-", "&": ""}


@dataclass
class Example:
    page: Path
    line: int
    language: str
    text: str
    marks: dict[str, str]

    def __str__(self) -> str:
        return f"{self.page.name}:{self.line}"


def need_pages() -> None:
    if not (tap.SRCDIR / "README.md").exists():
        tap.skip_all("the pages are not in this bundle")


def markdown() -> list[Path]:
    top = [tap.SRCDIR / "README.md", tap.SRCDIR / "CONTRIBUTING.md"]
    return [*top, *sorted(tap.SRCDIR.glob("docs/*.md"))]


def manuals() -> list[Path]:
    return sorted(tap.SRCDIR.glob("man/*.[1-8]"))


def prose(page: Path) -> str:
    """A Markdown page without its blocks and marks."""
    return re.sub(r"<!-- .* -->", "", FENCE.sub("", page.read_text()))


def _example(page: Path, block: re.Match[str], language: str, text: str) -> Example:
    above = block.string[: block.start()].splitlines()
    example = Example(page, len(above) + 1, language, text, {})
    while above and (comment := _COMMENT.fullmatch(above.pop())):
        name, _, value = (comment[1] or comment[2]).partition(": ")
        if name not in MARKS or name in example.marks or not (value or name == "continues"):
            raise ValueError(f"{example}: the mark {name!r} is unknown, repeated or empty")
        example.marks[name] = value
    if language not in RUN + DATA:
        raise ValueError(f"{example}: give the block one of the languages {RUN + DATA}")
    return example


def _blocks(page: Path) -> Iterator[Example]:
    source = page.read_text()
    if page.suffix == ".md":
        if stray := re.search(r"\n\n(    |\t).*|.*(```|~~~).*", FENCE.sub("-", source)):
            raise ValueError(f"{page.name}: put this between fences: {stray[0].strip()}")
        for block in FENCE.finditer(source):
            yield _example(page, block, block[3], textwrap.dedent(block[4]))
        return
    for block in _DISPLAY.finditer(source):
        text = re.sub(r"\\([e&-])", lambda escape: _ROFF[escape[1]], block[1] or block[2])
        shell = "console" if text.startswith("$ ") else "sh"
        yield _example(page, block, "c" if page.suffix in (".3", ".4") else shell, text)


def examples(page: Path) -> list[Example]:
    found: list[Example] = []
    for example in _blocks(page):
        if "continues" in example.marks:
            earlier = [other for other in found if other.language == example.language]
            if not earlier or "not run" in earlier[-1].marks or len(example.marks) > 1:
                raise ValueError(f"{example}: it must continue one that runs, with no other mark")
            earlier[-1].text += example.text
        elif example.language in RUN:
            found.append(example)
    return found
