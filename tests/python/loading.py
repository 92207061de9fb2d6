# SPDX-License-Identifier: Apache-2.0
"""gpumem.load() and its command, from folders and from a mock hub. None of it needs PyTorch."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest.mock
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tap
from hub import Hub
from rig import COMMAND, Case, contents, entry, gpumem, pack, tree

INDEX = "model.safetensors.index.json"
RECORD = "gpumem-source.json"
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
ALICE, BOB = 61001, 61002

home = tempfile.TemporaryDirectory(prefix="gpumem-hub.")
hub = Hub(home.name)
os.umask(0o022)


def weights(fill, name="w"):
    return pack({name: entry(0, 64)}, fill * 64)


def sharded(fill):
    index = json.dumps({"weight_map": dict(zip("ab", SHARDS))}).encode()
    return {INDEX: index, SHARDS[0]: weights(fill, "a"), SHARDS[1]: weights(fill, "b")}


def first_byte(path, name="w"):
    return contents(gpumem.load_safetensors(path, "dlpack"), name)[:1]


class LoadCase(Case):
    def setUp(self):
        super().setUp()
        os.environ["GPUMEM_ROOT"] = str(self.mount.root)

    def folder(self, name, files):
        top = self.mount.scratch / name
        shutil.rmtree(top, ignore_errors=True)
        for file, data in {"config.json": b"{}", **files}.items():
            (top / file).parent.mkdir(parents=True, exist_ok=True)
            (top / file).write_bytes(data)
        return top

    def command(self, *words):
        line = [sys.executable, "-m", "gpumem", "load", *map(str, words)]
        return subprocess.run(line, capture_output=True, text=True, check=False)


class Folders(LoadCase):
    def test_a_folder_is_loaded_without_leftovers_and_aligned(self):
        shifted = pack({"n": entry(0, 8), "w": entry(8, 65544)}, b"1" * 65544)
        leftovers = dict.fromkeys((".git/x", ".cache/huggingface/x", "x.incomplete"), b"")
        source = self.folder("m", {"model.safetensors": shifted, "a/b.txt": b"b", **leftovers})
        path = gpumem.load(source)
        self.assertEqual(self.dev / "m", path)
        self.assertEqual(b"1", first_byte(path))
        self.assertEqual(["a/b.txt", "config.json", "model.safetensors"], tree(path))
        self.assertEqual(shifted, (path / "model.safetensors").read_bytes())
        self.assertEqual(path, gpumem.load(path))
        for dest, expected in (self.dev / "x", "x"), (self.dev, "model.safetensors"):
            self.assertEqual(self.dev / expected, gpumem.load(source / "model.safetensors", dest))

    def test_a_reload_keeps_settings_other_files_and_what_is_unchanged(self):
        source = self.folder("m", sharded(b"1"))
        subprocess.run([COMMAND, "load", "-q", "--pin", source, self.dev], check=True)
        path = self.dev / "m"
        self.put("m/notes", b"mine")
        (path / SHARDS[0]).chmod(0o600)
        handle = gpumem.stat(path / SHARDS[1]).handle
        (source / SHARDS[0]).write_bytes(weights(b"2", "a"))
        (source / "config.json").unlink()
        gpumem.load(source)
        self.assertEqual([*SHARDS, INDEX, "notes"], tree(path))
        self.assertEqual(
            (b"2", handle), (first_byte(path, "a"), gpumem.stat(path / SHARDS[1]).handle)
        )
        self.assertTrue(gpumem.stat(path / SHARDS[0]).pin)
        self.assertEqual(0o600, (path / SHARDS[0]).stat().st_mode & 0o777)
        said = subprocess.run([COMMAND, "load", source, self.dev], check=True, capture_output=True)
        self.assertIn(b"0 loaded", said.stdout)

    def test_a_part_of_a_model_does_not_replace_the_whole(self):
        path = gpumem.load(self.folder("m", sharded(b"1")))
        new = sharded(b"2")
        for files in (
            {INDEX: new[INDEX], SHARDS[0]: new[SHARDS[0]]},
            {SHARDS[1]: new[SHARDS[1]]},
            {name: new[name] for name in SHARDS},
            {INDEX: new[INDEX]},
            {**new, SHARDS[1]: new[SHARDS[1]][:-1]},
            {"training_args.bin": b""},
        ):
            with self.subTest(list(files)), self.assertRaisesRegex(OSError, "download"):
                gpumem.load(self.folder("m", files))
        self.assertEqual([b"1"] * 2, [first_byte(path, name) for name in "ab"])
        gpumem.load(self.folder("m", {INDEX: new[INDEX], "model.safetensors": weights(b"3")}))
        self.assertEqual(b"3", first_byte(path))

    def test_a_source_that_changes_meanwhile_changes_nothing(self):
        path = gpumem.load(self.folder("m", sharded(b"1")))
        files, write = tree(self.dev), gpumem._upload.Upload.write
        for change in (
            lambda top: (top / SHARDS[0]).write_bytes(weights(b"3", "a")),
            lambda top: (top / "extra.json").touch(),
            lambda top: (top / "config.json").unlink(),
            lambda top: self.folder("m", sharded(b"3")),
        ):
            source = self.folder("m", sharded(b"2"))

            def write_then_change(upload, item, target, change=change, source=source):
                write(upload, item, target)
                if item.name == SHARDS[0]:
                    change(source)

            changing = unittest.mock.patch("gpumem._upload.Upload.write", write_then_change)
            with changing, self.fails(errno.ESTALE, "changed"):
                gpumem.load(source)
            self.assertEqual((files, b"1"), (tree(self.dev), first_byte(path, "a")))

    def test_a_killed_load_leaves_the_old_model_and_no_memory(self):
        path = gpumem.load(self.folder("m", sharded(b"1")))
        files = self.mount.stat("files")
        kill = (
            "import gpumem, os, sys; gpumem._models.call = lambda *a, **k: os.kill(os.getpid(), 9)"
        )
        line = [sys.executable, "-c", f"{kill}; gpumem.load(sys.argv[1])"]
        source = self.folder("m", sharded(b"2"))
        self.assertEqual(-9, subprocess.run([*line, source], check=False).returncode)
        self.assertEqual(b"1", first_byte(path, "a"))
        self.assertEqual(b"2", first_byte(gpumem.load(source), "a"))
        self.eventually(lambda: self.mount.stat("files") == files)

    def test_one_owners_model_does_not_replace_anothers(self):
        for owner in "ab":
            files = {
                "refs/main": b"0a\n",
                "snapshots/0a/model.safetensors": weights(owner.encode()),
            }
            self.folder(f"models--{owner}--m", files)
        self.assertEqual(self.dev / "m", gpumem.load(self.mount.scratch / "models--a--m"))
        with self.fails(errno.EEXIST, "a/m"):
            gpumem.load(self.mount.scratch / "models--b--m")
        self.assertEqual(b"a", first_byte(self.dev / "m"))

    def test_a_model_that_does_not_fit_leaves_nothing(self):
        source = self.folder("m", {"a": bytes(40 << 20), "b": bytes(40 << 20)})
        os.setxattr(self.dev, "user.gpumem.pin", b"1")
        with self.fails(errno.ENOSPC, source):
            gpumem.load(source)
        self.eventually(lambda: self.mount.stat("files") == 0)

    def test_mistakes_are_explained(self):
        source = self.folder("m", {"model.safetensors": weights(b"1")})
        with self.fails(errno.ENOENT, "check the path"):
            gpumem.load(source / "absent")
        with self.fails(errno.ENOENT, "make the folder first"):
            gpumem.load(source, self.dev / "absent/m")
        with self.fails(errno.ENODEV):
            gpumem.load(source, self.mount.scratch / "copy")
        with self.fails(errno.EEXIST, "a file and a folder"):
            gpumem.load(source, self.put("file", b""))
        self.assertRaisesRegex(ValueError, "bfloat16", gpumem.load, source, dtype="int8")
        self.assertRaisesRegex(ValueError, "OWNER/NAME", gpumem.load, "hf:a/../b")
        for target, code in ("nowhere", errno.ENOENT), (".", errno.ELOOP):
            (source / "link").symlink_to(target)
            with self.fails(code, "link"):
                gpumem.load(source)
            (source / "link").unlink()
        self.assertEqual(["file"], tree(self.dev))


class Names(LoadCase):
    def setUp(self):
        tap.need("huggingface_hub")
        super().setUp()
        hub.reset()
        shutil.rmtree(Path(home.name, "hub"), ignore_errors=True)

    def publish(self, name, files, revision="main"):
        hub.publish(name, self.folder(f"hub/{name}/{revision}", files), revision)

    def test_only_what_is_needed_is_fetched_and_the_next_call_asks_nothing(self):
        others = "pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "onnx/model.onnx"
        others += "onnx/config.json", "step-1/model.safetensors", "README.md", ".gitattributes"
        needed = {**sharded(b"1"), "tokenizer.json": b"{ }", "1_Pooling/config.json": b"[]"}
        self.publish("owner/m", {**needed, **dict.fromkeys(others, b"unused")})
        path = gpumem.load("owner/m")
        self.assertEqual(self.dev / "models/owner/m", path)
        self.assertEqual(sorted([*needed, "config.json"]), sorted(hub.downloads))
        self.assertEqual(sorted([*hub.downloads, RECORD]), tree(path))
        self.assertEqual(hub.commit("owner/m"), json.loads((path / RECORD).read_text())["commit"])
        hub.requests.clear()
        self.assertEqual((path, []), (gpumem.load("hf:owner/m"), hub.requests))

    def test_a_whole_repository_is_not_cut_down_by_the_next_call(self):
        self.publish("owner/m", {"model.safetensors": weights(b"1"), "extra.pt": b"x"})
        self.assertEqual(0, self.command("hf:owner/m", "--include", "*").returncode)
        hub.requests.clear()
        self.assertIn("extra.pt", tree(gpumem.load("owner/m")))
        self.assertEqual([], hub.requests)

    def test_a_model_to_which_others_can_add_files_is_not_used(self):
        self.publish("owner/m", {"model.safetensors": weights(b"1")})
        gpumem.load("owner/m").chmod(0o1777)
        self.assertEqual(self.dev / f"models-{os.geteuid()}/owner/m", gpumem.load("owner/m"))

    def test_a_pipeline_has_the_weights_of_each_part(self):
        needed = "model_index.json", "unet/diffusion_pytorch_model.safetensors", "scheduler/c.json"
        others = "v1.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"
        self.publish("owner/m", dict.fromkeys(needed + others, weights(b"1")))
        self.assertEqual(sorted([*needed, "config.json", RECORD]), tree(gpumem.load("owner/m")))

    def test_owners_and_revisions_do_not_meet(self):
        for fill, name, revision in (
            (b"1", "a/m", "main"),
            (b"2", "b/m", "main"),
            (b"3", "a/m", "v/2"),
        ):
            self.publish(name, {"model.safetensors": weights(fill)}, revision)
        paths = [gpumem.load(name) for name in ("a/m", "b/m", "a/m@v/2")]
        self.assertEqual([b"1", b"2", b"3"], list(map(first_byte, paths)))
        gpumem.load("a/m", self.dev / "m")
        with self.fails(errno.EEXIST, "a/m"):
            gpumem.load("b/m", self.dev / "m")

    def test_a_damaged_copy_is_loaded_again_even_with_the_hub_down(self):
        self.publish("owner/m", sharded(b"1"))
        path = gpumem.load("owner/m")
        hub.down = True
        for damage in Path.unlink, lambda file: file.write_bytes(weights(b"2", "a")):
            damage(path / SHARDS[0])
            self.assertEqual(b"1", first_byte(gpumem.load("owner/m"), "a"))
        with self.fails(errno.ENOENT, "out of reach"):
            gpumem.load("owner/other")

    def test_an_existing_path_wins(self):
        self.publish("owner/m", {"model.safetensors": weights(b"1")})
        self.folder("owner/m", {"model.safetensors": weights(b"2")})
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.mount.scratch)
        self.assertEqual((b"2", []), (first_byte(gpumem.load("owner/m")), hub.requests))

    def test_what_cannot_be_loaded_is_explained(self):
        self.publish("owner/onnx", {"onnx/model.onnx": b"x"})
        self.publish("owner/part", {INDEX: sharded(b"1")[INDEX], SHARDS[0]: b""})
        for name, words in (
            ("owner/onnx", "ONNX"),
            ("owner/part", SHARDS[1]),
            ("owner/none", "check the name"),
            ("owner/onnx@v9", "no such revision"),
        ):
            with self.fails(errno.ENOENT, words):
                gpumem.load(name)
        with unittest.mock.patch.dict(sys.modules, huggingface_hub=None):
            self.assertRaisesRegex(ImportError, "pip install", gpumem.load, "owner/onnx")
        self.assertEqual([], tree(self.dev))

    def test_eight_processes_load_it_once(self):
        self.publish("owner/m", sharded(b"1"))
        code = f"print(gpumem.stat(gpumem.load('owner/m') / {SHARDS[0]!r}).handle)"
        with ThreadPoolExecutor(8) as pool:
            self.assertEqual(1, len(set(pool.map(lambda _: self.python(code), range(8)))))
        self.assertEqual(1, hub.requests.count("/api/models/owner/m"))
        self.eventually(lambda: os.listdir(self.dev) == ["models"])

    def load_as(self, uid, name):
        cache = Path(home.name, str(uid))
        self.as_user(uid, "")
        cache.mkdir(exist_ok=True)
        os.chown(cache, uid, uid)
        os.chmod(home.name, 0o755)
        # Root fetches, since that imports modules which the user may not be able to read.
        first = f"""
import os
os.environ["HF_HOME"] = {str(cache)!r}
snapshot = gpumem._hub.fetch(gpumem._hub.parse({name!r}), gpumem._select.Request(), {{}})
gpumem._hub.fetch = lambda *_: snapshot
kept = gpumem.create(sys.argv[1], 1).close(), os.unlink(sys.argv[1])
"""
        code = f"path = gpumem.load({name!r}); gpumem.load_safetensors(path, 'dlpack'); print(path)"
        return os.path.relpath(self.as_user(uid, code, self.dev / "x", first=first), self.dev)

    def test_an_admins_copy_serves_all_unless_it_is_gated(self):
        os.setxattr(self.dev, "user.gpumem.share", b"readers")
        for name in "open", "gated", "new":
            self.publish(f"owner/{name}", {"model.safetensors": weights(b"1")})
        hub.gated.add("owner/gated")
        gpumem.load("owner/open")
        gated = gpumem.load("owner/gated")
        self.assertEqual({0}, {p.stat().st_mode & 0o077 for p in (gated, *gated.iterdir())})
        self.assertEqual("models/owner/open", self.load_as(ALICE, "owner/open"))
        self.assertEqual(f"models-{ALICE}/owner/gated", self.load_as(ALICE, "owner/gated"))
        self.assertEqual("models/owner/new", self.load_as(ALICE, "owner/new"))

    def test_one_users_folders_neither_serve_nor_stop_the_next(self):
        self.publish("owner/m", {"model.safetensors": weights(b"1")})
        self.assertEqual("models/owner/m", self.load_as(ALICE, "owner/m"))
        self.assertEqual(f"models-{BOB}/owner/m", self.load_as(BOB, "owner/m"))
        self.assertEqual(self.dev / "models-0/owner/m", gpumem.load("owner/m"))

    def test_the_command_filters_reports_and_fails_in_one_line(self):
        self.publish("owner/m", {"model.safetensors": weights(b"1"), "a.txt": b"", "b.txt": b""})
        done = self.command("--exclude", "a.*", "--pin", "hf:owner/m")
        path = self.dev / "models/owner/m"
        self.assertEqual((0, f"{path}\n"), (done.returncode, done.stdout))
        self.assertIn("100%", done.stderr)
        self.assertEqual(["b.txt", "config.json", RECORD, "model.safetensors"], tree(path))
        self.assertTrue(gpumem.stat(path / "model.safetensors").pin)
        done = self.command("-q", "--include", "*.txt", "hf:owner/m", self.dev / "text")
        self.assertEqual(("", ["a.txt", "b.txt", RECORD]), (done.stderr, tree(self.dev / "text")))
        done = self.command("--include", "\033*", "hf:owner/m")
        self.assertEqual(1, done.returncode)
        self.assertEqual("gpumem: \\x1b*: no file matches this pattern\n", done.stderr)


if __name__ == "__main__":
    tap.main()
