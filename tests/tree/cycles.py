# SPDX-License-Identifier: Apache-2.0
"""Dependencies run one way: between the top-level folders, and between the daemon's files."""

from __future__ import annotations

import graphlib
import unittest

import tap
from tree import product
from tree.product import files, includes, symbols

# These declare types that a whole folder shares, so including one is no use of its .c file.
SHARED_HEADERS = {"fs/daemon/fs.h", "fs/ioctl/ioctl.h", "fs/supervise/supervisor.h", "fs/sys/sys.h"}


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter({node: uses - {node} for node, uses in graph.items()}).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


def all_includes(file, known):
    found, pending = set(), [file]
    while pending:
        new = (set(includes(pending.pop())) & known) - found
        found |= new
        pending += new
    return found


class Cycles(unittest.TestCase):
    def test_a_cycle_is_found(self):
        self.assertIsNone(find_cycle({"a": {"a", "b"}, "b": {"c"}}))
        self.assertEqual("a -> b -> c -> a", find_cycle({"a": {"b"}, "b": {"c"}, "c": {"a"}}))

    def test_includes_between_folders(self):
        known, graph = set(files()), {}
        for file in known:
            used = {header.split("/")[0] for header in set(includes(file)) & known}
            graph.setdefault(file.split("/")[0], set()).update(used)
        self.assertIn("core", graph["fs"])
        self.assertIsNone(find_cycle(graph))

    def test_calls_and_includes_between_the_daemons_files(self):
        sources, headers = files("fs", pattern="*.c"), set(files("fs", pattern="*.h"))
        home = {name: file for file in sources for name in symbols(file).defined}
        graph = {
            file: {home[name] for name in symbols(file).needed if name in home}
            | {header[:-1] + "c" for header in all_includes(file, headers) - SHARED_HEADERS}
            for file in sources
        }
        self.assertIn("fs/tree/node.c", graph["fs/tree/file.c"])
        self.assertIsNone(find_cycle(graph))


if __name__ == "__main__":
    product.require()
    tap.main()
