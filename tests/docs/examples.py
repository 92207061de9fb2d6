# SPDX-License-Identifier: Apache-2.0
"""Every example in the Markdown pages and the manuals runs as shown, or says why it cannot."""

import functools
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import pages
import runner
import tap

pages.need_pages()
EXAMPLES = [found for page in pages.markdown() + pages.manuals() for found in pages.examples(page)]
LACK = runner.lack()


@unittest.skipIf(LACK, LACK)
class Example(unittest.TestCase):
    """Has a case for each example, named after its page and line."""


for example in EXAMPLES:
    if "not run" not in example.marks:
        name = re.sub(r"\W", "_", f"test_{example}")
        setattr(Example, name, functools.partialmethod(runner.run, example))


class NotRun(unittest.TestCase):
    def test_are_listed_and_parse(self):
        for example in EXAMPLES:
            if "not run" in example.marks:
                print(f"{example} is not run: {example.marks['not run']}")
                if example.language == "python":
                    compile(example.text, str(example), "exec")
                elif example.language == "sh":
                    subprocess.run(["bash", "-nc", example.text, str(example)], check=True)


class Checker(unittest.TestCase):
    """A page that has drifted is caught."""

    def parse(self, text, name="page.md"):
        with tempfile.TemporaryDirectory() as scratch:
            page = Path(scratch, name)
            page.write_text(text)
            return pages.examples(page)

    def test_no_block_escapes(self):
        for text in (
            "```\nls\n```\n",
            "```bash\nls\n```\n",
            "```sh\nls\n",
            "Run\n\n    ls\n",
            "<!-- not run: -->\n```sh\nls\n```\n",
            "<!-- not ran: it is hard -->\n```sh\nls\n```\n",
            "<!-- continues -->\n```sh\nls\n```\n",
        ):
            with self.subTest(text), self.assertRaises(ValueError):
                self.parse(text)
        found = self.parse("- Run\n\n  ```sh\n  ls\n  ```\n")
        found += self.parse(".Dl ls \\-l\n.Bd -literal\nls \\e\n.Ed\n", "page.1")
        self.assertEqual(["ls\n", "ls -l\n", "ls \\\n"], [example.text for example in found])

    @unittest.skipIf(LACK, LACK)
    def test_a_wrong_example_fails(self):
        for name, text, words in (
            ("page.md", "```sh\nfalse && true\ntrue\n```\n", "status 1"),
            ("page.md", "<!-- after: test -e made -->\n```sh\ntrue\n```\n", "test -e made"),
            ("page.md", "```console\n$ ls /gpumem\ndev0\n```\n", "but printed:\ndev0\nsys"),
            ("page.md", "```sh\ntouch build/from-an-example\n```\n", "Read-only"),
            ("page.3", ".Bd -literal\nstruct gpumem_block { int size; };\n.Ed\n", "static assert"),
        ):
            with self.subTest(text), self.assertRaisesRegex(AssertionError, words):
                runner.run(self, *self.parse(text, name))


tap.main()
