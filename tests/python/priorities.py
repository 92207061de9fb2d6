# SPDX-License-Identifier: Apache-2.0
"""A priority reaches the file that is leased, however that file came to be."""

import os
import subprocess

import tap
from derived import ALICE, BOB, SHIFTED, WHERE
from rig import COMMAND, Case

PRIORITY = "user.gpumem.priority"
SAVE = "gpumem.save_safetensors(gpumem.load_safetensors(sys.argv[1], 'dlpack'), sys.argv[2])"


def priority(path):
    return int(os.getxattr(path, PRIORITY))


def set_priority(path, value):
    os.setxattr(path, PRIORITY, b"%d" % value)


class Priorities(Case):
    def folder(self, name, value):
        if os.geteuid():
            self.skipTest("only root can act as other users")
        self.mount.scratch.chmod(0o755)
        (path := self.dev / name).mkdir()
        os.chown(path, ALICE, ALICE)
        set_priority(path, value)
        return path

    def load(self, *paths):
        self.as_user(ALICE, "gpumem.load(*sys.argv[1:])", *paths)

    def load_by_command(self, *paths):
        """The capability lets the user reach the command, wherever it was built."""
        user = f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"
        reach = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
        subprocess.run(["setpriv", *user, *reach, COMMAND, "load", "-q", *paths], check=True)

    def test_what_a_user_loads_takes_its_folders_and_keeps_its_own(self):
        (source := self.mount.scratch / "source").mkdir()
        for name, load in ("python", self.load), ("command", self.load_by_command):
            for outer, own in (-3, 9), (7, 0):
                model = self.folder(f"{name}{outer}{own}", outer) / "model"
                file = model / "weights"
                with self.subTest(name, outer=outer, own=own):
                    (source / "weights").write_bytes(b"1")
                    load(source, model)
                    self.assertEqual((outer, outer), (priority(model), priority(file)))
                    set_priority(file, own)
                    set_priority(model, 4)
                    (source / "weights").write_bytes(b"22")
                    (source / "added").touch()
                    load(source, model)
                    self.assertEqual(b"22", file.read_bytes())
                    found = map(priority, (model, model / "added", file))
                    self.assertEqual([4, 4, own], list(found))
                (source / "added").unlink(missing_ok=True)

    def test_so_does_what_a_user_saves(self):
        path, source = self.folder("m", 7) / "policy", self.put("source", SHIFTED)
        os.chown(source, ALICE, ALICE)
        self.as_user(ALICE, SAVE, source, path)
        self.assertEqual(7, priority(path))
        for value in 9, 0, -2:
            set_priority(path, value)
            self.as_user(ALICE, SAVE, source, path)
            self.assertEqual(value, priority(path))

    def test_a_copy_follows_its_source_but_lifts_no_stranger(self):
        path = self.folder("m", 0) / "file"
        path.write_bytes(SHIFTED)
        os.chown(path, ALICE, ALICE)
        os.setxattr(path, "user.gpumem.share", b"readers")
        set_priority(path, 5)
        copies = [self.as_user(uid, WHERE, path) for uid in (BOB, ALICE)]
        self.assertEqual([0, 5], list(map(priority, copies)))
        for value, wanted in (8, [0, 8]), (-1, [-1, -1]):
            set_priority(path, value)
            self.assertEqual(wanted, list(map(priority, copies)))


if __name__ == "__main__":
    tap.main()
