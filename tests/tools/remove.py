#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""gpumem rm's arguments, and ls --summary. tests/lib/delete.c has what rm does to holders."""

from __future__ import annotations

import os

import tap
from tools.rig import GPUMEM, HOSTILE, MIB, Case

NOBODY = 65534


class Rm(Case):
    def test_deletes_links_and_not_what_they_lead_to(self) -> None:
        self.mount("split=32M:32M")
        kept, outside = self.make("kept/a"), self.scratch / "outside"
        outside.write_text("stays")
        self.make("d/e/big", 4 * MIB)
        self.make("../dev1/other")
        (self.dev / "d/out").symlink_to(outside)
        (self.dev / "link").symlink_to(kept.parent)
        os.mkfifo(self.dev / "d/fifo")
        self.assertEqual(
            "", self.out("rm", "-r", "dev0/d/e", "dev0/d/", "dev0/link/", "dev1/other")
        )
        self.assertEqual((["kept"], "stays"), (os.listdir(self.dev), outside.read_text()))
        self.assertEqual(["dev0/kept/a"], [row["name"] for row in self.rows("ls")])
        self.run_gpumem("rm", "a", cwd=kept.parent)
        self.assertEqual(0, self.fs.stat("used_bytes"))

    def test_refuses_and_goes_on(self) -> None:
        self.mount()
        kept, outside = self.make("d/a"), self.scratch / "outside"
        outside.write_text("stays")
        for words, why in (
            (["dev0/d"], "add -r"),
            (["dev0/none"], "No such file"),
            (["-r", "dev0"], "only what is in a device"),
            (["-r", self.fs.root], "not in a gpumemfs"),
            (["-r", "dev0/d/.."], "its own name"),
            (["-r", self.fs.root / "sys/options"], "not on a device"),
            ([outside], "not in a gpumemfs"),
        ):
            last = self.make("last")
            self.assertIn(why, self.err("rm", *words, last))
            self.assertEqual((True, True, False), (kept.exists(), outside.exists(), last.exists()))
        self.assertIn("name a file", self.err("rm", status=2))

    def test_another_users_file(self) -> None:
        if os.geteuid():
            self.skipTest("acting as another user takes root")
        self.mount()
        self.fs.scratch.chmod(0o755)
        file = self.make("d/a")
        pid = self.holder(file)
        with open(GPUMEM, "rb") as program:  # the build may be where only root can go
            fd = program.fileno()
            nobody = {"executable": f"/proc/self/fd/{fd}", "pass_fds": [fd], "cwd": "/"}
            nobody |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            for mode, why in (0o755, "Permission denied"), (0o1777, "not permitted"):
                file.parent.chmod(mode)
                self.assertIn(why, self.run_gpumem("rm", "--kill", file, status=1, **nobody)[1])
                self.assertTrue(file.exists())
            file.parent.chmod(0o777)
            self.assertNotIn(str(pid), "".join(self.run_gpumem("rm", "--kill", file, **nobody)))
        self.assertFalse(file.exists())
        self.assertEqual(f"{pid}\n", self.out("who", "--pids"))

    def test_any_name(self) -> None:
        self.mount()
        paths = [self.make(b"d/" + name) for name in HOSTILE]
        pid = self.holder(paths[1])
        said = self.out("rm", "-rn", "dev0/d")
        self.assertEqual(len(paths) + 1, said.count("would delete"))
        self.assertIn(f"\\x1b[31mred\n  process {pid} (open) would keep it\n", said)
        self.assertRegex(self.err("rm", "-r", "dev0/d"), rf"^[^\n]*red: deleted, .* {pid} .*\n$")
        self.assertEqual([], os.listdir(self.dev))


class Summary(Case):
    def test_a_row_for_each_model(self) -> None:
        self.mount()
        names = (
            "all/gpt2/config.json all/gpt2/model.safetensors all/gpt2/.copy/model.safetensors "
            "all/sd/model_index.json all/sd/unet/config.json all/sd/unet/w.bin all/one.gguf "
            "all/notes all/more/notes hub/models--a--b/blobs/1 hub/models--a--b/blobs/2 loose"
        )
        paths = [self.make(name) for name in names.split()]
        pids = sorted(self.holder(path) for path in paths[:2])
        self.out("evict", paths[1])
        rows = self.rows("ls", "--summary")
        self.assertEqual(
            [
                ("dev0/all", "folder", 2),
                ("dev0/all/gpt2", "model", 3),
                ("dev0/all/one.gguf", "model", 1),
                ("dev0/all/sd", "model", 3),
                ("dev0/hub/models--a--b", "model", 2),
                ("dev0/loose", "file", 1),
            ],
            [(row["name"], row["kind"], row["files"]) for row in rows],
        )
        keys = "size", "resident_bytes", "state", "hold", "holders"
        self.assertEqual([3000, 2000, "partial", "open", pids], [rows[1][key] for key in keys])
        paths[1].unlink()
        self.assertEqual(
            "    2 dev0/all/gpt2\n    1 dev0/all/gpt2 (deleted)\n",
            self.out("ls", "-no", "files,name", "--summary", "dev0/all/gpt2"),
        )
        self.assertIn("choose", self.err("ls", "--summary", "--tree", status=2))


tap.main()
