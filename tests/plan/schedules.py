# SPDX-License-Identifier: Apache-2.0
"""Lifetimes from a schedule in JSON."""

from __future__ import annotations

import json
from typing import Any

import tap
from planning import Case, parse


def op(reads: str = "", defines: str = "", **more: Any) -> dict[str, Any]:
    return {"reads": list(reads), "defines": list(defines), **more}


def schedule(*operations: dict[str, Any], buffers: Any = None, **more: Any) -> str:
    """Buffers have one-letter names and 8 bytes, unless ``buffers`` says otherwise."""
    sizes = {**dict.fromkeys("abcdtuvwx", 8), **(buffers or {})}
    return json.dumps({"buffers": sizes, "operations": operations, **more})


class Liveness(Case):
    def lives(self, text: str, *options: str) -> str:
        """Each row as NAME LOWER-UPPER, with =NAME for what it shares; the plan must validate."""
        out = self.plan(text, *options)[0]
        self.plan(out, "--validate")
        rows = {row["id"]: row for row in parse(out)}
        for row in rows.values():
            self.assertEqual(rows[row["shares"] or row["id"]]["offset"], row["offset"])
        return ", ".join(
            f"{name} {row['lower']}-{row['upper']}" + (row["shares"] and "=" + row["shares"])
            for name, row in rows.items()
        )

    def test_kinds_of_buffer(self) -> None:
        steps = op("xw", "a"), op("a", "bu"), op("b", "c"), op("", "d")
        text = schedule(*steps, parameters=["x"], constants=["w"], outputs=["c"])
        self.assertEqual("x 0-4, a 0-2, b 1-3, u 1-2, c 2-4, d 3-4", self.lives(text))
        self.assertTrue(self.lives(text, "--constants").startswith("w 0-4, x 0-4, a 0-2"))
        self.assertEqual("a 0-2, c 2-4", self.lives(text, "--only", "c,a"))
        self.assertEqual("x 0-1", self.lives(schedule(parameters="x")))
        self.assertEqual("", self.lives("{}"))

    def test_an_alias_keeps_its_target_alive(self) -> None:
        views = {"u": {"alias": "a"}, "v": {"alias": "u"}}
        steps = op("", "a"), op("a", "u"), op("", "v"), op("v"), op("", "b")
        text = schedule(*steps, buffers=views)
        self.assertEqual("a 0-4, u 1-2=a, v 2-4=u, b 4-5", self.lives(text))
        self.assertIn("a 0-5", self.lives(schedule(*steps, buffers=views, outputs=["v"])))

    def test_reuse_makes_a_group_that_is_freed_last(self) -> None:
        steps = op("", "a"), op("a", "b", reuse=True), op("b", "c", reuse=["b"]), op("c")
        text = schedule(*steps, buffers={"c": 4})
        self.assertEqual("a 0-1, b 1-2=a, c 2-4=b", self.lives(text, "--trace", "trace.csv"))
        self.assertEqual(
            "time,event,id,size,shares,offset\n"
            "0,allocate,a,8,,0\n1,share,b,8,a,0\n2,share,c,4,b,0\n4,free,a,8,,0\n",
            (self.scratch / "trace.csv").read_text(),
        )

    def test_reuse_is_refused(self) -> None:
        first, second = op("", "a"), op("a", "b", reuse=True)
        view = {"v": {"alias": "a"}}
        for why, text in {
            "not allowed": schedule(first, op("a", "b")),
            "larger": schedule(first, second, buffers={"b": 9}),
            "read later": schedule(first, second, op("a")),
            "an output": schedule(first, second, outputs=["a"]),
            "a parameter": schedule(second, parameters=["a"]),
            "alias read later": schedule(op("", "av"), second, op("v"), buffers=view),
            "alias read here": schedule(op("", "av"), op("av", "b", reuse="a"), buffers=view),
            "next time round": schedule(first, op(loop="f"), bodies={"f": [second]}),
        }.items():
            with self.subTest(why):
                self.assertEqual("", self.rows(text)["b"]["shares"])

    def test_an_operand_is_reused_once(self) -> None:
        text = schedule(op("", "a"), op("aa", "bc", reuse=True))
        self.assertEqual("a 0-1, b 1-2=a, c 1-2", self.lives(text))

    def test_a_group_takes_the_strictest_alignment(self) -> None:
        sizes = {"x": 1, "a": 1, "b": {"size": 1, "alignment": "1K"}}
        text = schedule(op("", "a"), op("a", "b", reuse=True), buffers=sizes, parameters="x")
        self.assertEqual("1024", self.rows(text, "--algorithm=greedy-by-size")["a"]["offset"])

    def test_bodies_share_space(self) -> None:
        bodies = {"f": [op("", "t"), op("t", "a")], "g": [op("", "u"), op("u", "a")]}
        text = schedule(op("", "a", branch=["f", "g"]), op("a", "b"), bodies=bodies)
        self.assertEqual("a 0-7, t 1-3, u 3-5, b 6-7", self.lives(text))
        self.assertIn("heap 16 ", self.plan(text)[1])

    def test_each_call_has_its_own_buffers(self) -> None:
        text = schedule(op(call="f"), op(call="f"), bodies={"f": [op("", "t")]}, buffers={"t#2": 1})
        self.assertEqual("t 1-2, t#3 4-5", self.lives(text))

    def test_a_loop_keeps_what_it_reads_from_outside(self) -> None:
        bodies = {"f": [op("a", "t"), op(loop="g"), op("", "u")], "g": [op("t"), op()]}
        for kind, end in ("call", 3), ("loop", 9):
            text = schedule(op("", "a"), op(**{kind: "f"}), bodies=bodies)
            self.assertEqual(f"a 0-{end}, t 2-7, u 7-8", self.lives(text))


class Errors(Case):
    def test_programs(self) -> None:
        recursive = {"f": [op(call="g")], "g": [op(name="back", loop="f")]}
        for text, message in {
            schedule(op("a", name="early"), op("", "a")): "'early' reads 'a' before it is defined",
            schedule(op("a", "a")): "'operations[0]' reads 'a' before",
            schedule(op("", "a"), op("", "a")): "'operations[1]' defines 'a', which is already",
            schedule(op("", "x"), parameters="x"): "defines 'x', which is already",
            schedule(op(call="f"), op("t"), bodies={"f": [op("", "t")]}): "reads 't' before",
            schedule(op("", "v"), buffers={"v": {"alias": "v"}}): "alias of 'v' before",
            schedule(outputs="a"): "defines the output 'a'",
            schedule(op(call="f"), bodies=recursive): "'back' makes a recursive call to 'f'",
            schedule(op("", "ab"), buffers={"a": 2**62, "b": 2**62}): "'b': overflow",
        }.items():
            self.refuses(text, message)

    def test_documents(self) -> None:
        for text, message in {
            '{\n"buffers": }': ":2: bad JSON",
            '{"buffers": {"a": 1, "a": 2}}': "duplicate",
            '{"outputs": "a\\u0000"}': ":1: bad JSON: a string holds a NUL character",
            "[]": "must be an object",
            '{"operations": {}}': "'operations' must be a list",
            schedule(op("z")): "'z' is not in \"buffers\"",
            schedule(op(call="f")): "'f' is not in \"bodies\"",
            schedule({"read": ["a"]}): "unknown key 'read'",
            schedule({"reads": [1]}): "'reads' must be a name or a list of names",
            schedule(buffers={"a": -1}): "buffer 'a': the size is negative",
            schedule(buffers={"a": 1.5}): "the size must be a whole number",
            schedule(buffers={"a": {}}): "needs either a size or an alias",
            "[" * 100000: "depth",
        }.items():
            self.refuses(text, message)

    def test_limits(self) -> None:
        def nest(depth: int, calls: int) -> str:
            bodies = {str(n): [op(call=str(n + 1))] * calls for n in range(1, depth)}
            return schedule(op(call="1"), bodies={**bodies, str(depth): []})

        self.plan(nest(100, 1))
        self.refuses(nest(101, 1), "limit of 100")
        self.refuses(nest(90, 2), "limit of 16000000")


if __name__ == "__main__":
    tap.main()
