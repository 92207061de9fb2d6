# SPDX-License-Identifier: Apache-2.0
"""Aligned copies: that they are shared, whose are trusted, and that they go with their source."""

import errno
import mmap
import os
import random
import shutil
import unittest.mock
import warnings
from concurrent.futures import ThreadPoolExecutor

import tap
from rig import MIB, Case, contents, entry, gpumem, pack, tree

SOURCES = "user.gpumem.sources"
ALICE, BOB = 61001, 61002
WHERE = "print(gpumem.load_safetensors(sys.argv[1], 'dlpack').buffers[0].path)"

Case.strict = True
warnings.simplefilter("error", gpumem.CopyWarning)
os.umask(0o022)


def load(path, **options):
    return gpumem.load_safetensors(path, "dlpack", **options)


def checkpoint(*sizes, seed=0):
    """A file with tensors of these sizes, and their bytes by name."""
    rng, header, end = random.Random(seed), {}, 0
    tensors = {f"t{i}": rng.randbytes(size) for i, size in enumerate(sizes)}
    for name, data in tensors.items():
        header[name], end = entry(end, end + len(data)), end + len(data)
    return pack(header, b"".join(tensors.values())), tensors


SHIFTED, TENSORS = checkpoint(8, 40000, 30000)
OTHER, OTHER_TENSORS = checkpoint(8, 40000, 30000, seed=1)


def once_after(target, action):
    """A patch that calls ``action`` when the first call of a method of Derived has returned."""
    real, left = getattr(gpumem._derived.Derived, target), [action]

    def method(*args):
        result = real(*args)
        if left:
            left.pop()()
        return result

    return unittest.mock.patch.object(gpumem._derived.Derived, target, method)


class Copies(Case):
    options = "size=256M"

    def assert_holds(self, tensors, weights):
        self.assertEqual(list(tensors), list(weights))
        for name, data in tensors.items():
            if data:
                self.assertEqual(0, weights[name].ptr % 16)
                self.assertTrue(data == contents(weights, name), name)


class Aligning(Copies):
    def test_any_layout_is_aligned_and_leaves_the_file_alone(self):
        rng = random.Random(3)
        for seed in range(25):
            sizes = [rng.choice((0, 1, 8, 100, 4096, 9001)) for _ in range(rng.randint(1, 12))]
            data, tensors = checkpoint(*sizes, seed=seed)
            path = self.put("m.safetensors", data)
            with self.subTest(sizes), load(path) as weights:
                self.assert_holds(tensors, weights)
                self.assertEqual(data, path.read_bytes())

    def test_processes_share_one_copy_and_the_original_is_swapped_out(self):
        data, tensors = checkpoint(8, 20 * MIB + 4, 20 * MIB - 4096)
        path = self.put("model/m.safetensors", data)
        code = "print(*(b.handle for b in gpumem.load_safetensors(sys.argv[1], 'dlpack').buffers))"
        with ThreadPoolExecutor(4) as pool:
            (handle,) = set(pool.map(lambda _: self.python(code, path), range(4)))
        weights = load(path.parent)
        self.assert_holds(tensors, weights)
        self.assertEqual([int(handle)], [buffer.handle for buffer in weights.buffers])
        self.assertEqual(["model/m.safetensors", "model/m.safetensors.aligned"], tree(self.dev))
        self.assertLessEqual(self.mount.stat("used_bytes"), len(data) * 1.05)

    def test_a_small_misaligned_part_is_copied_alone(self):
        data, tensors = checkpoint(80 * MIB, 8, 100_000)
        weights = load(self.put("m", data))
        self.assert_holds(tensors, weights)
        self.assertEqual([len(data), 100_000], [buffer.size for buffer in weights.buffers])

    def test_a_copy_goes_when_its_source_changes_in_any_way(self):
        def overwrite(path):
            before = path.stat()
            with path.open("r+b") as file:
                file.seek(-1, os.SEEK_END)
                file.write(b"!")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

        def write_on_the_gpu(path):
            with gpumem.attach(path, writable=True) as buffer:
                buffer.write(b"!", len(SHIFTED) - 1)

        changes = (
            overwrite,
            write_on_the_gpu,
            lambda path: self.put("new", SHIFTED[:-1] + b"!").rename(path),
            lambda path: path.chmod(0o600),
            lambda path: os.setxattr(path, "user.gpumem.share", b"readers"),
            lambda path: os.truncate(path, 0),
            lambda path: path.unlink(),
        )
        paths = [self.put(f"m{i}", SHIFTED) for i in range(len(changes))]
        before = [load(path) for path in paths]
        kept = self.put("kept", SHIFTED)
        load(kept)
        gpumem.pin(kept)
        kept.rename(self.dev / "moved")
        for change, path in zip(changes, paths):
            change(path)
        for path in paths[:3]:  # before the daemon has removed their copies
            self.assertEqual(b"!", contents(load(path), "t2")[-1:])
            path.unlink()
        self.eventually(lambda: [p.name for p in self.dev.glob("*.aligned")] == ["kept.aligned"])
        for weights in before:
            self.assert_holds(TENSORS, weights)

    def test_a_copy_that_was_written_is_not_used(self):
        path = self.put("m", SHIFTED)
        load(path)
        with open(f"{path}.aligned", "r+b") as file:
            file.write(b"!" * 8)
        self.assert_holds(TENSORS, load(path))

    def test_removing_the_folder_removes_everything(self):
        for _ in range(10):
            path = self.put("model/m", SHIFTED)
            load(path)
            shutil.rmtree(path.parent)
        self.eventually(lambda: self.mount.stat("files") == 0)

    def test_a_file_of_the_same_name_is_left_alone(self):
        path, other = self.put("m", SHIFTED), self.put("m.aligned", b"mine")
        weights = load(path)
        self.assert_holds(TENSORS, weights)
        self.assertEqual(f"derived-{os.geteuid()}", weights.buffers[0].path.parent.name)
        self.assertEqual(b"mine", other.read_bytes())

    def test_beside_a_writer_the_copy_is_private_and_says_so(self):
        path = self.put("m", SHIFTED)
        warns = self.assertWarnsRegex(gpumem.CopyWarning, "70000 bytes.*attached for writing")
        with gpumem.attach(path, writable=True), warns:
            self.assert_holds(TENSORS, load(path))

    def test_a_store_through_a_mapping_of_the_source_is_seen(self):
        path = self.put("m", SHIFTED)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            for byte in b"!?":
                load(path)
                memory[-1] = byte
                self.assertEqual(byte, contents(load(path), "t2")[-1])

    def test_a_swappable_writer_leaves_no_stale_copy(self):
        path = self.put("m", SHIFTED)
        with gpumem.attach(path, writable=True, swappable=True) as buffer:
            for byte in b"!", b"?":
                with gpumem.use(buffer):
                    buffer.write(byte, len(SHIFTED) - 1)
                gpumem.evict(path)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", gpumem.CopyWarning)
                    self.assertEqual(byte, contents(load(path), "t2")[-1:])

    def test_a_shard_that_links_out_of_the_mount_is_named(self):
        (self.mount.scratch / "m").write_bytes(SHIFTED)
        (self.dev / "model").mkdir()
        (self.dev / "model/m.safetensors").symlink_to(self.mount.scratch / "m")
        with self.fails(errno.ENODEV, "m.safetensors", "not a file on a device"):
            load(self.dev / "model")

    def test_a_swappable_user_keeps_a_copy_that_has_gone(self):
        path = self.put("m", SHIFTED)
        weights = load(path, swappable=True)
        path.write_bytes(OTHER)
        self.eventually(lambda: tree(self.dev) == ["m"])
        with gpumem.use(weights):
            self.assert_holds(TENSORS, weights)
        self.assertTrue(weights.reload())
        with gpumem.use(weights):
            self.assert_holds(OTHER_TENSORS, weights)

    def test_a_copy_is_not_left_behind_by_a_source_that_moves_to_another_folder(self):
        path = self.put("public/m", SHIFTED)
        weights = load(path)
        (self.dev / "private").mkdir(0o700)
        path.rename(self.dev / "private/m")
        self.eventually(lambda: tree(self.dev) == ["private/m"])
        self.assert_holds(TENSORS, weights)

    def test_a_link_to_a_copy_outlives_a_reload_of_its_folder(self):
        disk = self.mount.scratch / "model"
        disk.mkdir()
        (disk / "m.safetensors").write_bytes(checkpoint(40008, 40000)[0])  # no start aligns it
        folder = gpumem.load(disk, self.dev)
        load(folder)
        os.link(folder / "m.safetensors.aligned", self.dev / "kept")
        (disk / "m.safetensors").write_bytes(OTHER)
        gpumem.load(disk, self.dev)
        self.eventually(lambda: len(tree(self.dev)) == 2)
        self.assertEqual(["kept", "model/m.safetensors"], tree(self.dev))

    def test_the_name_of_a_copy_that_has_gone_does_not_lead_to_its_link(self):
        path, copy = self.put("m", SHIFTED), self.dev / "m.aligned"
        load(path)
        os.link(copy, self.dev / "kept")
        kept = copy.read_bytes()
        path.unlink()
        self.eventually(lambda: not copy.exists())
        copy.write_bytes(b"new")
        self.assertEqual(kept, (self.dev / "kept").read_bytes())

    def test_no_copy_that_was_written_is_replaced(self):
        path, written = self.put("m", SHIFTED), []
        for _ in range(4):
            written.append(load(path).buffers[0].path)
            written[-1].write_bytes(b"mine")
        self.assertEqual(4, len(set(written)))
        first, again = (load(path).buffers[0] for _ in range(2))
        self.assertEqual(first.handle, again.handle)
        written[1].unlink()
        self.assert_holds(TENSORS, load(path))
        self.assertEqual([b"mine"] * 2, [copy.read_bytes() for copy in written[2:]])


class Meanwhile(Copies):
    """Another program acts between two steps of a load."""

    def test_a_file_that_takes_the_name_is_left_alone(self):
        path = self.put("m", SHIFTED)
        with once_after("_adopt", lambda: self.put("m.aligned", b"mine")):
            self.assert_holds(TENSORS, load(path))
        self.assertEqual(b"mine", (self.dev / "m.aligned").read_bytes())

    def swap_copies(self):
        """The source m stays as it is, and m.aligned becomes another file's copy."""
        os.rename(self.dev / "m", self.dev / "aside")
        load(self.put("m", OTHER))
        os.rename(self.dev / "aside", self.dev / "m")

    def test_another_files_copy_is_not_attached(self):
        for swappable in False, True:
            path = self.put("m", SHIFTED)
            with once_after("get", self.swap_copies):
                weights = load(path, swappable=swappable)
            with gpumem.use(weights):
                self.assert_holds(TENSORS, weights)

    def test_another_files_copy_is_not_reloaded(self):
        weights = load(self.put("m", checkpoint(8, 40000, 30000, seed=2)[0]))
        self.put("new", SHIFTED).rename(self.dev / "m")
        with once_after("get", self.swap_copies):
            self.assertTrue(weights.reload())
        self.assert_holds(TENSORS, weights)

    def test_a_source_that_is_replaced_is_opened_again(self):
        for step in "__init__", "_adopt":
            path = self.put(step, SHIFTED)
            with once_after(step, lambda path=path: self.put("new", OTHER).rename(path)):
                self.assert_holds(OTHER_TENSORS, load(path))

    def test_a_source_that_lives_on_under_another_name_is_opened_again(self):
        path, real = self.put("m", SHIFTED), gpumem._align.status_of
        os.link(path, self.dev / "backup")
        pending = [self.put("new", OTHER)]

        def replace_and_ask(*args):
            if pending:
                pending.pop().rename(path)
            return real(*args)

        with unittest.mock.patch("gpumem._align.status_of", replace_and_ask):
            self.assert_holds(OTHER_TENSORS, load(path))
        self.assertEqual(["backup", "m", "m.aligned"], tree(self.dev))

    def test_a_write_that_keeps_the_time_is_noticed(self):
        path = self.put("m", SHIFTED)
        before, real = path.stat(), gpumem._derived.Derived._adopt

        def write_and_adopt(*args):
            with path.open("r+b") as file:
                file.write(OTHER)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            real(*args)

        patch = unittest.mock.patch.object(gpumem._derived.Derived, "_adopt", write_and_adopt)
        with patch, self.fails(errno.ESTALE, "changed while"):
            load(path)
        self.assert_holds(OTHER_TENSORS, load(path))


class Users(Case):
    def test_a_copy_has_its_sources_permissions_but_for_writing(self):
        for mode, share, expected in (0o666, b"readers", 0o644), (0o640, b"writers", 0o640):
            path = self.put(f"{mode:o}", SHIFTED)
            path.chmod(mode)
            os.setxattr(path, "user.gpumem.share", share)
            copy = load(path).buffers[0].path
            self.assertEqual(expected, copy.stat().st_mode & 0o777)
            self.assertEqual(share, os.getxattr(copy, "user.gpumem.share"))

    def owned_by_alice(self, name):
        self.as_user(ALICE, "")
        path = self.put(name, SHIFTED)
        os.chown(path, ALICE, ALICE)
        os.setxattr(path, "user.gpumem.share", b"readers")
        return path

    def test_the_owners_copy_serves_everyone_and_a_strangers_only_them(self):
        path = self.owned_by_alice("m")
        self.assertIn(f"/derived-{BOB}/", self.as_user(BOB, WHERE, path))
        for uid in ALICE, BOB, 0:
            self.assertEqual(f"{path}.aligned", self.as_user(uid, WHERE, path))
        path.unlink()
        self.eventually(lambda: not tree(self.dev))

    def test_a_copy_that_others_could_have_changed_is_not_used(self):
        spoilers = (
            lambda copy: os.chown(copy, BOB, BOB),
            lambda copy: copy.chmod(0o664),
            lambda copy: copy.parent.chmod(0o777),
            lambda copy: os.chown(copy.parent, BOB, BOB),
        )
        for number, spoil in enumerate(spoilers):
            path = self.owned_by_alice(f"{number}/m")
            copy = load(path).buffers[0].path
            self.assertEqual((path.parent, ALICE), (copy.parent, copy.stat().st_uid))
            spoil(copy)
            self.assertEqual("derived-0", load(path).buffers[0].path.parent.name)

    def test_a_taken_name_locks_nobody_out(self):
        path = self.owned_by_alice("m")
        self.as_user(ALICE, "os.mkdir(sys.argv[1], 0o777)", self.dev / f"derived-{BOB}")
        self.assertIn(f"/derived-{BOB}.1/", self.as_user(BOB, WHERE, path))

    def test_only_the_owner_names_sources_and_only_visible_ones(self):
        code = """
try:
    os.setxattr(sys.argv[1], "user.gpumem.sources", sys.argv[2].encode())
except OSError as error:
    print(error.errno)
"""
        file, source = self.owned_by_alice("copy"), self.put("source", b"")
        file.chmod(0o666)
        handle = os.getxattr(source, "user.gpumem.handle").decode()
        self.assertEqual(str(errno.EPERM), self.as_user(BOB, code, file, handle))
        for mode, expected in (0o600, str(errno.ESTALE)), (0o644, ""):
            source.chmod(mode)
            self.assertEqual(expected, self.as_user(ALICE, code, file, handle))


class Attribute(Case):
    def test_bad_values_are_refused_and_change_nothing(self):
        file, source, gone = (self.put(name, b"x") for name in ("copy", "source", "gone"))
        own, good, stale = (os.getxattr(p, "user.gpumem.handle") for p in (file, source, gone))
        gone.unlink()
        os.setxattr(file, SOURCES, b" ".join([good] * 1024) + b"\n")
        for value, code in (
            (b"", errno.EINVAL),
            (good[1:], errno.EINVAL),
            (good + b"0", errno.EINVAL),
            (good + b"," + good, errno.EINVAL),
            (good + b"  " + good, errno.EINVAL),
            (own, errno.EINVAL),
            (good + b" " + stale, errno.ESTALE),
            (b"f" * 16, errno.ESTALE),
            (b" ".join([good] * 1025), errno.E2BIG),
        ):
            with self.subTest(value[:40]), self.fails(code):
                os.setxattr(file, SOURCES, value)
        self.assertEqual(b"1024", os.getxattr(file, SOURCES))
        self.assertNotIn(SOURCES, os.listxattr(file))

    def test_a_copy_and_marked_folders_go_but_not_links_or_what_was_written_since(self):
        source, copy, edited = (self.put(name, b"x") for name in ("source", "a/copy", "edited"))
        (self.dev / "b").mkdir()
        os.link(copy, self.dev / "b/link")
        os.setxattr(copy.parent, "user.gpumem-derived", b"")
        for file in edited, copy:
            os.setxattr(file, SOURCES, os.getxattr(source, "user.gpumem.handle"))
        edited.write_bytes(b"mine")
        source.unlink()
        self.assertEqual(b"-1", os.getxattr(copy, SOURCES))
        self.eventually(lambda: sorted(os.listdir(self.dev)) == ["b", "edited"])
        self.assertEqual(b"0", os.getxattr(self.dev / "b/link", SOURCES))

    def test_a_copy_that_was_moved_or_linked_outlives_its_source(self):
        names = "moved", "linked", "folder/sub/inside", "model/beside", "stuck"
        source = self.put("model/source", b"x")
        (self.dev / "folder").mkdir()
        for name in names:
            os.setxattr(self.put(name, b"y"), SOURCES, os.getxattr(source, "user.gpumem.handle"))
        for name in "folder", "folder/sub":
            os.setxattr(self.dev / name, "user.gpumem-derived", b"")
        for name in "moved", "folder", "model":
            os.rename(self.dev / name, self.dev / f"{name}2")
        os.link(self.dev / "linked", self.dev / "linked2")
        (self.dev / "linked").unlink()
        os.link(self.dev / "stuck", self.dev / "passing")
        (self.dev / "passing").unlink()
        with self.fails(errno.EISDIR):
            os.rename(self.dev / "stuck", self.dev / "folder2")
        (self.dev / "model2/source").unlink()
        kept = ["folder2", "linked2", "model2", "moved2"]
        self.eventually(lambda: sorted(os.listdir(self.dev)) == kept)
        self.eventually(lambda: not os.listdir(self.dev / "model2"))
        for name in "moved2", "linked2", "folder2/sub/inside":
            self.assertEqual(b"0", os.getxattr(self.dev / name, SOURCES))
            self.assertEqual(b"y", (self.dev / name).read_bytes())


if __name__ == "__main__":
    tap.main()
