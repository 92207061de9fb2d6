# SPDX-License-Identifier: Apache-2.0
"""The product defines nothing that it does not use. The compiler sees to what is static."""

from __future__ import annotations

import collections
import re
import unittest

import tap
from tree import product
from tree.product import code, files, symbols

# What these define is fixed from outside, or is for callers outside.
FIXED = {
    *("include/gpumem.h", "include/gpumem_ioctl.h", "include/gpumem_plan.h"),
    *("cuda/abi.h", "cuda/emu/control.h", "cuda/emu/kernel.h", "python/dlpack.c", "python/use.c"),
}
CALLED_FROM_OUTSIDE = re.compile(r"main|dlsym|(cu|nvml)[A-Z]\w+|gpumem_\w+|gm_py_\w+")


class Unused(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        cls.uses = collections.Counter(word for file in files() for word in product.words(file))

    def named_once(self, find):
        private = [file for file in files() if file not in FIXED]
        found = [(file, name) for file in private for name in find(code(file))]
        self.assertTrue(found)
        return [f"{file}: {name}" for file, name in found if self.uses[name] == 1]

    def test_every_global_serves_another_file(self):
        sources = files(pattern="*.c")
        needed = {name for file in sources for name in symbols(file).needed}
        idle = {
            name
            for file in sources
            for name in symbols(file).defined - needed
            if not CALLED_FROM_OUTSIDE.fullmatch(name)
        }
        self.assertEqual(set(), idle)

    def test_every_header_is_included(self):
        included = {header for file in files() for header in product.includes(file)}
        self.assertEqual(set(), set(files(pattern="*.h")) - included)

    def test_macros(self):
        def macros(text):
            names = re.findall(r"^\s*#\s*define (\w+)", text, re.M)
            # These configure the header that follows them.
            return [
                n for n in names if not n.startswith(("FUSE_USE_", "HASH_", "uthash_", "obstack_"))
            ]

        self.assertEqual([], self.named_once(macros))

    def test_inline_functions(self):
        find = re.compile(r"^static inline [^(]*?(\w+)\(", re.M).findall
        self.assertEqual([], self.named_once(find))

    def test_enumerators(self):
        def enumerators(text):
            bodies = re.findall(r"\benum(?: \w+)? \{(.*?)\}", text, re.S)
            # The first may be used as zero.
            return [n for body in bodies for n in re.findall(r",\s*(\w+)", body)]

        self.assertEqual([], self.named_once(enumerators))

    def test_members(self):
        def members(text):
            bodies = re.findall(r"^(?:static )?struct(?: \w+)? \{(.*?)^\}", text, re.S | re.M)
            return [
                n
                for body in bodies
                for n in re.findall(r"\b([a-z]\w*)(?:\[.*\]| : \d+)?[,;]", body)
            ]

        self.assertEqual([], self.named_once(members))


if __name__ == "__main__":
    product.require()
    tap.main()
