# SPDX-License-Identifier: Apache-2.0
"""What a page points to exists: pages, headings, manuals, source files, commands and options."""

import functools
import re
import subprocess
import unittest

import pages
import tap

pages.need_pages()
FOLDERS = "common|core|cuda|examples|fs|include|lib|plan|preload|python|scripts|tests|tools"
SOURCE = rf"(?:{FOLDERS})/[\w/.-]+\.(?:c|h|py|sh|txt)"


def found_in_prose(pattern):
    found = [
        (page, match)
        for page in pages.markdown()
        for match in re.findall(pattern, pages.prose(page))
    ]
    assert found, pattern
    return found


def anchors(page):
    headings = re.findall(r"^#+ (.*)", pages.prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@functools.cache
def help_of(command):
    words = [tap.BUILDDIR / "tools/gpumem", command, "--help"]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


class Links(unittest.TestCase):
    def test_lead_to_a_file_and_a_heading(self):
        for page, link in found_in_prose(r"\]\((?!https://)([^)]*)\)"):
            with self.subTest(page=page.name, link=link):
                file, _, anchor = link.partition("#")
                target = page.parent / file if file else page
                self.assertTrue(target.exists())
                if anchor:
                    self.assertIn(anchor, anchors(target))

    def test_the_readme_leads_to_every_page(self):
        readme, *others = pages.markdown()
        for page in others:
            link = f"]({page.relative_to(tap.SRCDIR)})"
            self.assertTrue(link in readme.read_text(), page.name)

    def test_our_manuals_exist(self):
        named = found_in_prose(r"\b((?:lib)?gpumem[\w-]*)\((\d)\)")
        for page in pages.manuals():
            references = re.findall(r"\bXr ((?:lib)?gpumem\S*) (\d)", page.read_text())
            named += [(page, reference) for reference in references]
        for page, (name, section) in named:
            with self.subTest(page=page.name, name=name):
                self.assertIn(tap.SRCDIR / f"man/{name}.{section}", pages.manuals())

    def test_source_files_exist(self):
        for page, file in found_in_prose(f"`({SOURCE})`"):
            with self.subTest(page=page.name, file=file):
                self.assertTrue((tap.SRCDIR / file).exists())

    def test_commands_have_the_options_named(self):
        for page, (command, rest) in found_in_prose(r"`(?:[^`\n]*\()?gpumem ([a-z]+)([^`]*)`"):
            with self.subTest(page=page.name, command=command):
                known = re.findall(r"--[\w-]+", help_of(command))
                for option in re.findall(r"--[\w-]+", rest.partition(" -- ")[0]):
                    self.assertIn(option, known)


tap.main()
