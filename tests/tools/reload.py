#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""gpumem load over an older version: what it keeps, what it refuses, and who may race with it."""

import contextlib
import ctypes
import errno
import fcntl
import json
import mmap
import os
import shutil
import signal
import struct
import subprocess
import sys
import time

import tap
from fs.mount import eventually
from tools.rig import GPUMEM, MIB, PATIENCE, Case

STAMP = "user.gpumem-load"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NOBODY = 65534
RENAME_EXCHANGE = 2

# From include/gpumem_ioctl.h
DIRECTORY_SIZE = 88
DIRECTORY = 0xC000E723 | DIRECTORY_SIZE << 16


def safetensors(*sizes):
    """The file, and where each tensor begins in it."""
    ends = [sum(sizes[: i + 1]) for i in range(len(sizes))]
    header = {
        f"t{i}": {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
        for i, (size, end) in enumerate(zip(sizes, ends))
    }
    text = json.dumps({"__metadata__": {"data_offsets": "[0,1]"}, **header}).encode()
    begins = [8 + len(text) + end - size for size, end in zip(sizes, ends)]
    return struct.pack("<Q", len(text)) + text + os.urandom(ends[-1]), begins


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def read(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def sharded():
    index = json.dumps({"weight_map": dict(zip("ab", SHARDS))}).encode()
    return {"config.json": b"{}", INDEX: index, **{name: safetensors(64)[0] for name in SHARDS}}


class Reload(Case):
    options = "size=64M"

    def setUp(self):
        super().setUp()
        self.mount(self.options)
        self.source = self.scratch / "source"
        self.target = self.dev / "m"

    def load(self, *options, files=None):
        write(self.source, files or {})
        self.out("load", "-q", *options, "-T", self.source, self.target)

    def start(self, *options, **settings):
        command = [GPUMEM, "load", "-q", *options, "-T", self.source, self.target]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    @contextlib.contextmanager
    def paused(self, *options):
        """A load that is stopped while it uploads the file "large"."""
        if tap.ON_GPU:
            self.skipTest("only for the emulator")
        slow = {**os.environ, "GPUMEM_EMU_BANDWIDTH": "20000000"}
        del slow["GPUMEM_EMU_CONTROL"]
        process = self.start("-j1", *options, env=slow)
        self.assertTrue(eventually(lambda: list(self.dev.glob("gpumem-*/*/new/large"))))
        process.send_signal(signal.SIGSTOP)
        yield process
        process.send_signal(signal.SIGCONT)
        process.wait(PATIENCE)

    def assert_nothing_hidden(self):
        self.assertTrue(eventually(lambda: os.listdir(self.dev) == ["m"]), os.listdir(self.dev))


class OtherPrograms(Reload):
    @contextlib.contextmanager
    def renaming(self):
        """A program keeps moving a file between two folders, elsewhere on the mount."""
        write(self.dev, {"busy/f": b"", "busy/in/g": b""})
        script = "import os\nwhile True: os.rename('f', 'in/f'); os.rename('in/f', 'f')"
        with subprocess.Popen([sys.executable, "-c", script], cwd=self.dev / "busy") as renamer:
            try:
                before = (self.dev / "busy").stat().st_mtime_ns
                self.assertTrue(eventually(lambda: (self.dev / "busy").stat().st_mtime_ns > before))
                yield
            finally:
                renamer.kill()

    def test_writes_by_any_route_succeed_and_stay(self):
        self.load(files={"a": b"0", "sub/b": b"0"})
        (self.target / "out").mkdir()
        folders = {name: os.open(self.target / name, os.O_RDONLY) for name in (".", "sub", "out")}
        for fd in folders.values():
            self.addCleanup(os.close, fd)
        made = {}
        with (self.target / "log").open("wb", buffering=0) as log:
            for version in (b"1", b"2", b"3", b"4"):
                write(self.source, {"a": version, "sub/b": version})
                process = self.start()
                while process.poll() is None:
                    for folder, fd in folders.items():
                        by_path, by_fd = (
                            os.path.normpath(f"{folder}/{len(made)}{x}") for x in "pd"
                        )
                        (self.target / by_path).write_bytes(b"")
                        os.close(os.open(os.path.basename(by_fd), os.O_CREAT, dir_fd=fd))
                        made.update({by_path: b"", by_fd: b""})
                    log.write(b"x")
                    made["log"] = made.get("log", b"") + b"x"
                    time.sleep(0.002)
                self.assertEqual(0, process.returncode, process.stderr.read())
        self.assertEqual({**made, "a": b"4", "sub/b": b"4"}, read(self.target))

    def test_their_folders_can_be_reached_while_others_rename(self):
        self.load(files={"a": b"0"})
        write(self.target, {"out/deep/first": b""})
        held = os.open(self.target / "out/deep", os.O_RDONLY)
        self.addCleanup(os.close, held)
        with self.renaming():
            for version in "123456":
                self.load(files={"a": version.encode()})
                (self.target / "out/deep" / version).write_bytes(b"new")
                os.rename(version, "last", src_dir_fd=held, dst_dir_fd=held)
                self.assertFalse((self.target / "out/deep" / version).exists())
        self.assertEqual({"first": b"", "last": b"new"}, read(self.target / "out/deep"))

    def test_an_open_folder_of_theirs_keeps_its_path(self):
        self.load(files={"a": b"0"})
        (self.target / "out").mkdir()
        held = os.open(self.target / "out", os.O_RDONLY)
        self.addCleanup(os.close, held)
        self.load(files={"a": b"1"})
        self.assert_nothing_hidden()
        for _ in range(3):
            self.assertEqual({"a": b"1"}, read(self.target))
        self.assertEqual(str(self.target / "out"), os.readlink(f"/proc/self/fd/{held}"))

    def test_a_file_that_was_open_does_not_keep_its_name_from_its_successor(self):
        self.load(files={"a": b"0", "sub/b": b"0"})
        (self.target / "out").mkdir()
        held = {name: os.open(self.target / name, os.O_RDONLY) for name in (".", "sub", "out")}
        for fd in held.values():
            self.addCleanup(os.close, fd)
            self.addCleanup(os.close, os.open("log", os.O_CREAT, dir_fd=fd))
        with self.renaming():  # so that the kernel may fail to move "out"
            self.load(files={"a": b"1", "sub/b": b"1"})
        for name, fd in held.items():
            write(self.target / name, {"next": b"next"})
            new = (self.target / name / "next").rename(self.target / name / "log").stat().st_ino
            self.assertTrue(eventually(lambda: os.stat("log", dir_fd=fd).st_ino == new), name)  # noqa: B023

    def test_a_working_directory_follows_the_folder(self):
        self.load(files={"a": b"0"})
        write(self.target, {"state": b"old", "junk": b""})
        script = "read -r _; mkdir d; echo new >d/t; mv d/t state; ln state d/s; rm junk; echo *"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["sh", "-ec", script], cwd=self.target, **pipes) as shell:
            self.load(files={"a": b"1"})
            self.load(files={"a": b"2"})
            # Keeping these open keeps their contents, so a stale cache would show.
            with (self.target / "state").open(), (self.target / "junk").open():
                self.assertEqual(b"a d state\n", shell.communicate(b"\n")[0])
                self.assertFalse((self.target / "junk").exists())
                self.assertEqual({"a": b"2", "state": b"new\n", "d/s": b"new\n"}, read(self.target))

    def test_one_descriptor_never_reads_two_versions(self):
        self.load(files={"a": b"0", "b": b"0"})
        folder = os.open(self.target, os.O_PATH)
        self.addCleanup(os.close, folder)
        self.load(files={"a": b"1", "b": b"1"})
        with self.assertRaises(OSError) as caught:
            os.open("b", os.O_RDONLY, dir_fd=folder)
        self.assertEqual(errno.ESTALE, caught.exception.errno)
        self.assertFalse(os.path.samestat(os.fstat(folder), os.stat(self.target)))

    def test_a_new_name_does_not_bury_their_folder(self):
        self.load(files={"a": b"0", "x/loaded": b"0"})
        write(self.target, {"x/theirs": b"1"})
        shutil.rmtree(self.source / "x")
        write(self.source, {"x": b"file"})
        self.assertIn("was not loaded", self.err("load", "-T", self.source, self.target))
        self.assertEqual({"a", "x/loaded", "x/theirs"}, set(read(self.target)))
        (self.target / "x/theirs").unlink()
        self.load()
        self.assertEqual({"a": b"0", "x": b"file"}, read(self.target))

    def test_two_loads_at_once_do_not_mix(self):
        self.load(files={"config": b"0", "large": b"0"})
        write(self.source, {"large": bytes(9 * MIB)})
        other = {"config": b"other", "large": b"other"}
        write(self.scratch / "other", other)
        with self.paused() as process:
            self.out("load", "-T", self.scratch / "other", self.target)
        self.assertIn("has just changed it", process.stderr.read())
        self.assertEqual(other, read(self.target))


class Names(Reload):
    def test_reloading_uses_up_none(self):
        self.load(files={"same": b"s", "sub/same": b"s", "sub/a": b"0"})
        write(self.target, {"out/theirs": b""})
        self.assert_nothing_hidden()
        before = read(self.target)
        for version in b"1", b"2", b"0":
            self.load(files={"sub/a": version})
            self.assertEqual({**before, "sub/a": version}, read(self.target))

        def used():
            status = os.statvfs(self.dev)
            return status.f_files - status.f_ffree

        self.assertTrue(eventually(lambda: used() == 7), used())


class Users(Reload):
    options = "size=64M,allow_other"

    def setUp(self):
        if os.geteuid():
            self.skipTest("acting as another user takes root")
        super().setUp()
        self.fs.scratch.chmod(0o755)

    def test_a_merge_needs_the_rights_that_its_removals_would(self):
        self.load(files={"sub/a": b"root's"})
        (self.dev / "open").mkdir()
        self.target = self.target.rename(self.dev / "open/m")
        for folder in (self.dev / "open", self.target):
            folder.chmod(0o777)

        def merge():
            if pid := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            status = 255
            try:
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
                status = replace(self.fs.root, self.target)
            finally:
                os._exit(status)

        for mode in (0o755, 0o1777):
            (self.target / "sub").chmod(mode)
            self.assertEqual(errno.EACCES, merge())
            self.assertEqual({"sub/a": b"root's"}, read(self.target))
        (self.target / "sub").chmod(0o777)
        self.assertEqual(0, merge())
        self.assertEqual({"sub/a": b"new"}, read(self.target))
        self.assertEqual(0, (self.target / "sub").stat().st_uid)


def replace(root, target):
    """Replace sub/a of a folder with system calls alone. Returns 0 or an errno."""
    with (root / "sys/ctl").open("r+b", buffering=0) as control:
        name = fcntl.ioctl(control, DIRECTORY, bytes(DIRECTORY_SIZE))[8:].rstrip(b"\0")
        staged = root / "dev0" / os.fsdecode(name) / "new"
        write(staged, {"sub/a": b"new"})
        os.setxattr(staged, "user.gpumem.merge", b"keep")
        libc = ctypes.CDLL(None, use_errno=True)
        failed = libc.renameat2(-1, bytes(staged), -1, bytes(target), RENAME_EXCHANGE)
        return ctypes.get_errno() if failed else 0


class Kill(Reload):
    def test_at_any_moment_leaves_one_version_and_no_more(self):
        def version(number):
            return {
                "same": b"s",
                f"only{number}": b"",
                **{f"f{i}": b"%d" % number for i in range(8)},
            }

        def update(number):
            for old in self.source.glob("only*"):
                old.unlink()
            write(self.source, {k: v for k, v in version(number).items() if k != "same"})

        self.load("--pin", files=version(0))
        write(self.target, {"theirs": b"t"})
        update(1)
        began = time.monotonic()
        self.load("--pin")
        span, present, held = time.monotonic() - began, 1, self.fs.stat("pinned_bytes")
        for number in range(2, 22):
            update(number)
            inode = self.target.stat().st_ino
            process = self.start("--pin")
            end = time.monotonic() + (span * number / 20 if number % 4 else PATIENCE)
            while time.monotonic() < end and self.target.stat().st_ino == inode:
                pass
            process.kill()
            process.wait()
            self.assert_nothing_hidden()
            present = present if self.target.stat().st_ino == inode else number
            self.assertEqual({**version(present), "theirs": b"t"}, read(self.target))
            self.assertTrue(eventually(lambda: self.fs.stat("pinned_bytes") == held))
            self.assertTrue(eventually(lambda: self.fs.stat("files") == 11))


class ChangingSource(Reload):
    def rewrite(self, name):
        path = self.source / name
        before = path.stat()
        with path.open("r+b") as file:
            file.write(b"!")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def replace(self, name):
        shutil.copy2(self.source / name, self.scratch / "twin")
        (self.scratch / "twin").rename(self.source / name)

    def retarget(self, name):
        shutil.copy2(self.source / name, self.scratch / "blob")
        (self.source / name).unlink()
        (self.source / name).symlink_to(self.scratch / "blob")

    def test_every_kind_of_change_leaves_the_old_version(self):
        old = {"same": b"s", "small": b"0", "large": b"0"}
        changes = [(self.rewrite, name) for name in old] + [
            (self.replace, "large"),
            (self.retarget, "small"),
            (lambda name: write(self.source, {name: b""}), "added"),
            (lambda name: (self.source / name).unlink(), "same"),
        ]
        for change, name in changes:
            with self.subTest(change=change.__name__, name=name):
                shutil.rmtree(self.source, ignore_errors=True)
                self.load(files=old)
                write(self.source, {"small": b"1", "large": bytes(9 * MIB)})
                with self.paused() as process:
                    change(name)
                self.assertIn("changed while it was read", process.stderr.read())
                self.assertEqual((1, old), (process.returncode, read(self.target)))
                self.assert_nothing_hidden()

    def test_a_store_through_a_mapping_is_noticed(self):
        write(self.source, {"large": bytes(9 * MIB)})
        with (self.source / "large").open("r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            view[0] = 1  # later stores to this page leave the file's times alone
            self.load()
            view[0] = 2
            self.load()
            self.assertEqual(2, (self.target / "large").read_bytes()[0])
            with self.paused() as process:
                process.send_signal(signal.SIGCONT)
                count = 0
                while process.poll() is None:
                    view[:8] = struct.pack("Q", count := count + 1)
            self.assertIn("changed while it was read", process.stderr.read())


class Models(Reload):
    def refused(self, old, new, words):
        for folder in (self.source, self.target):
            shutil.rmtree(folder, ignore_errors=True)
        self.load(files=old)
        shutil.rmtree(self.source)
        write(self.source, new)
        self.assertIn(words, self.err("load", "--force", "-T", self.source, self.target))
        self.assertEqual(old, read(self.target))

    def test_an_incomplete_model_does_not_replace_a_whole_one(self):
        whole = sharded()
        for lost in ([SHARDS[0]], [SHARDS[1]], SHARDS, [INDEX], [SHARDS[0], INDEX]):
            with self.subTest(lost=lost):
                rest = {name: data for name, data in whole.items() if name not in lost}
                self.refused(whole, rest, f"lacks {lost[0]}")
        self.refused(whole, {**whole, SHARDS[1]: whole[SHARDS[1]][:-1]}, "only a part")
        self.refused(whole, {**whole, INDEX: whole[INDEX][:-1]}, "not valid JSON")
        self.refused({"config.json": b"", "model.bin": b"w"}, {"config.json": b""}, "model.bin")
        pipeline = {"model_index.json": b'{"unet": ["diffusers", "UNet"]}', "vae/w.bin": b"w"}
        self.refused({**pipeline, "unet/w.bin": b"w"}, pipeline, "lacks unet/w.bin")

    def test_a_part_may_be_loaded_where_nothing_is_lost(self):
        write(self.source, sharded())
        _, err = self.run_gpumem("load", "--exclude", SHARDS[1], self.source, self.target)
        self.assertIn(f"warning: it lacks {SHARDS[1]}", err)
        self.load(files={"pytorch_model.bin.index.json": b'{"weight_map": {"a": "skipped.bin"}}'})
        shutil.rmtree(self.source)
        self.load(files={"model.safetensors": safetensors(8)[0]})
        self.assertEqual(["model.safetensors"], os.listdir(self.target))

    def cache(self, owner):
        folder = self.scratch / f"models--{owner}--net"
        write(folder, {"refs/main": b"aaaa", "snapshots/aaaa/config.json": owner.encode()})
        return folder

    def test_another_owner_does_not_replace_a_model(self):
        self.out("load", self.cache("alpha"), self.dev)
        beta = self.cache("beta")
        for words in ((beta, self.dev), ("-T", beta / "snapshots/aaaa", self.dev / "net")):
            self.assertIn("holds alpha/net, and beta/net", self.err("load", *words))
        self.assertEqual({"config.json": b"alpha"}, read(self.dev / "net"))
        write(self.source, {"config.json": b"mine"})
        self.assertRegex(self.out("load", "-T", self.source, self.dev / "net"), "copy of .*alpha")

    def test_a_cache_updates_the_copy_of_its_snapshot(self):
        cache = self.cache("alpha")
        self.out("load", cache / "snapshots/aaaa", self.target)
        self.out("load", cache, self.target)
        self.assertEqual(["config.json"], os.listdir(self.target))

    def test_an_owner_who_arrives_during_the_load_is_not_replaced(self):
        self.source = self.cache("beta")
        write(self.source, {"snapshots/aaaa/large": bytes(9 * MIB)})
        with self.paused() as process:
            self.out("load", "-T", self.cache("alpha"), self.target)
        self.assertIn("holds alpha/net", process.stderr.read())
        self.assertEqual({"config.json": b"alpha"}, read(self.target))

    def test_stamps_of_the_first_release_are_understood(self):
        # As "gpumem load" of commit aa6847d wrote them, and as tar --xattrs restores them.
        folder, ctime = self.dev / "net", "1798216479.674835704"
        sample = {
            "config.json": (b"old\n", "4 1798216479.674835704 80577e1fd02ecdcc 11347069 " + ctime),
            "sub/vocab.txt": (
                b"gone\n",
                "5 1798216479.674835704 0de477d3d686836e 11347070 " + ctime,
            ),
        }
        for name, (data, stamp) in sample.items():
            write(folder, {name: data})
            os.setxattr(folder / name, STAMP, stamp.encode())
            os.utime(folder / name, ns=(0, int(stamp.split()[1].replace(".", ""))))
        os.setxattr(folder, STAMP, b"/tmp/loadsample/models--alpha--net")
        write(folder, {"notes": b"mine"})
        self.assertIn("holds alpha/net", self.err("load", self.cache("beta"), self.dev))
        self.out("load", self.cache("alpha"), self.dev)
        self.assertEqual(["config.json", "notes"], sorted(os.listdir(folder)))
        self.assertEqual(b"alpha", (folder / "config.json").read_bytes())


class Settings(Reload):
    def settings(self, path):
        return self.attr(path, "pin"), self.attr(path, "share"), path.stat().st_mode & 0o777

    def test_a_replaced_file_keeps_its_own(self):
        self.target.mkdir()
        os.setxattr(self.target, "user.gpumem.share", b"readers")
        self.load(files={"a": b"0", "b": b"0"})
        self.out("pin", self.target / "a")
        os.setxattr(self.target / "b", "user.gpumem.share", b"writers")
        (self.target / "a").chmod(0o440)
        (self.target / "b").chmod(0o606)
        self.load(files={"a": bytes(9 * MIB), "b": b"1"})
        write(self.source, {"a": b"2"})
        self.out("load", self.source / "a", self.target)
        self.assertEqual(("1", "readers", 0o440), self.settings(self.target / "a"))
        self.assertEqual(("0", "writers", 0o606), self.settings(self.target / "b"))
        self.load("--pin", "--share", files={"b": b"2"})
        self.assertEqual(("1", "readers", 0o606), self.settings(self.target / "b"))

    def test_shards_with_new_names_keep_those_of_the_old(self):
        self.load("--pin", "--share", files={"model.safetensors": safetensors(8)[0]})
        (self.target / "model.safetensors").chmod(0o440)
        shutil.rmtree(self.source)
        self.load(files=sharded())
        for name in SHARDS:
            self.assertEqual(("1", "readers", 0o440), self.settings(self.target / name))
        self.assertEqual("0", self.attr(self.target / "config.json", "pin"))

    def test_a_pin_is_kept_where_only_one_version_fits(self):
        self.load("--pin", files={"a": bytes(40 * MIB)})
        self.load(files={"a": b"1" * 40 * MIB})
        self.assertEqual("1", self.attr(self.target / "a", "pin"))
        self.assertTrue(read(self.source) == read(self.target))

    def test_pin_and_evict_follow_links(self):
        blobs = [self.make("blobs/1"), self.make("blobs/more/2")]
        self.target.mkdir()
        links = {"a": "../blobs/1", "twin": "a", "sub": "../blobs/more", "loop": "."}
        for name, to in links.items():
            (self.target / name).symlink_to(to)
        self.assertEqual(2, self.out("pin", "-rv", self.target).count("pinned"))
        self.assertEqual(["1", "1"], [self.attr(blob, "pin") for blob in blobs])
        (self.target / "dangling").symlink_to("absent")
        (self.target / "away").symlink_to(self.scratch)
        said = self.err("evict", "-r", "--unpin", self.target)
        self.assertIn("dangling: skipped", said)
        self.assertIn("away: skipped", said)
        self.assertEqual(["swapped"] * 2, [self.attr(blob, "state") for blob in blobs])
        self.out("prefetch", "-r", self.dev)

    def test_the_start_offset_aligns_the_most_bytes(self):
        for large in (4096, 9 * MIB):
            layouts = [(8, large), (large, 8, 256), (256, 3, large, 5, 512)]
            if large < MIB:  # the header's length varies too, so one of these needs a start of 0
                layouts.append((-safetensors(100, large)[1][0] % 256, large))
            for sizes in layouts:
                data, begins = safetensors(*sizes)
                self.load(files={"w": data})
                start = int(self.attr(self.target / "w", "start"))
                self.assertEqual(0, (start + begins[sizes.index(large)]) % 256, sizes)
                self.assertTrue(data == (self.target / "w").read_bytes())


class Selection(Reload):
    def test_patterns_and_download_leftovers(self):
        clutter = [".git/x", ".cache/huggingface/download/a.lock", "w.bin.incomplete"]
        files = ["a.json", "w.txt", "onnx/a.json", "onnx/deep/w.txt"]
        write(self.source, dict.fromkeys(files + clutter, b""))
        for options, names in (
            ((), "a.json onnx onnx/a.json onnx/deep onnx/deep/w.txt w.txt"),
            (("--exclude", "onnx/"), "a.json w.txt"),
            (("--include", "*.json"), "a.json onnx onnx/a.json"),
            (("--include=onnx", "--include=w*", "--exclude=*/deep"), "onnx onnx/a.json w.txt"),
        ):
            self.load(*options)
            found = sorted(str(path.relative_to(self.target)) for path in self.target.rglob("*"))
            self.assertEqual(names, " ".join(found))
        self.assertIn("none of", self.err("load", "--include=z", self.source, self.dev))
        self.assertIn("a file", self.err("load", "--exclude=z", self.source / "w.txt", self.dev))
        self.err("load", "--include=", self.source, self.dev, status=2)

    def test_python_gets_names_and_conversions(self):
        os.environ.update(PYTHON=sys.executable, PYTHONPATH=str(self.scratch))
        main = b"import json, sys; print(json.dumps(sys.argv[1:])); sys.exit('hf:bad' in sys.argv)"
        write(self.scratch, {"gpumem/__init__.py": b"", "source/a": b""})
        self.assertIn("package gpumem", self.err("load", "hf:o/n"))
        write(self.scratch, {"gpumem/__main__.py": main})
        (self.dev / "in").mkdir()
        for words, passed in (
            (["hf:o/n"], ["--", "hf:o/n"]),
            (
                ["--exclude", "-x", "hf:o/n", "dev0"],
                ["--exclude=-x", "--", "hf:o/n", self.dev],
            ),
            (["hf:o/n@a/b", self.dev / "in"], ["--", "hf:o/n@a/b", self.dev / "in/n"]),
            (
                ["--pin", "--dtype", "bf16", self.source, self.target],
                ["--pin", "--dtype=bf16", "--", self.source, self.target],
            ),
        ):
            self.assertEqual(["load", *map(str, passed)], json.loads(self.out("load", *words)))
        self.assertEqual("", self.out("load", "-q", "hf:o/n"))
        self.err("load", "hf:bad")
        self.assertIn("--jobs", self.err("load", "-j2", "hf:o/n", status=2))
        self.err("load", "hf:o/n", "hf:o/m", status=2)
        os.environ["PYTHON"] = str(self.scratch / "absent")
        self.assertIn("cannot be run", self.err("load", "hf:o/n"))


tap.main()
