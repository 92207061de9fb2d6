# SPDX-License-Identifier: Apache-2.0
"""Loading and saving safetensors, on files from the stock library and on malformed ones."""

import errno
import functools
import json
import os
import random
import struct
import subprocess
import unittest.mock
import warnings

import tap
from rig import COMMAND, MIB, Case, contents, entry, gpumem, is_inside, pack

INDEX = "model.safetensors.index.json"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
GOOD = pack({"a": entry(0, 32), "b": entry(32, 64, [4, 2], "F32")}, bytes(range(64)))

Case.strict = True
warnings.simplefilter("error", gpumem.CopyWarning)


def load(path, **options):
    return gpumem.load_safetensors(path, "dlpack", **options)


class Loading(Case):
    def test_device_memory_is_cuda_and_reaches_numpy_only_as_a_copy(self):
        tap.need("numpy")
        path = self.put("m.safetensors", GOOD)
        self.assertEqual(2, load(path)["a"].__dlpack_device__()[0])
        with self.fails(errno.ENOTSUP, path, "mode='copy'"):
            gpumem.load_safetensors(path, "numpy")
        self.assertEqual(GOOD[-32:], gpumem.load_safetensors(path, "numpy", "copy")["b"].tobytes())
        with self.fails(errno.ENOTSUP):
            gpumem.empty(self.dev / "t", 4, "uint8", "numpy")
        self.assertFalse((self.dev / "t").exists())

    def test_copy_mode_lets_go_of_the_file(self):
        path = self.put("m.safetensors", GOOD)
        weights = load(path, mode="copy")
        path.write_bytes(b"")
        self.assertEqual(bytes(range(32, 64)), contents(weights, "b"))

    def test_a_dtype_that_the_framework_lacks_is_named(self):
        tap.need("numpy")
        path = self.put("m.safetensors", pack({"w": entry(0, 3, [4], "F6_E2M3")}, bytes(3)))
        with self.assertRaisesRegex(TypeError, "'w' of .*m.safetensors.*no float6_e2m3fn"):
            gpumem.load_safetensors(path, "numpy")
        self.assertEqual("float6_e2m3fn", load(path)["w"].dtype)
        self.assertRaises(ValueError, gpumem.load_safetensors, path, "tensorflow")
        self.assertRaises(ValueError, load, path, mode="rw")

    def test_cp_and_load_align_any_header(self):
        source = self.mount.scratch / "m.safetensors"
        for size in (48, 9 * MIB):
            for padding in (0, 1, 7, 130, 200_001):
                source.write_bytes(pack({"w": entry(0, size)}, b"abc" * (size // 3), padding))
                for name, command in (("cp", ["cp"]), ("load", [COMMAND, "load", "-q"])):
                    subprocess.run([*command, source, self.dev / name], check=True)
                    self.assertEqual(0, load(self.dev / name)["w"].ptr % 256)
                    self.assertTrue(source.read_bytes() == (self.dev / name).read_bytes())

    def test_a_few_misaligned_bytes_are_copied_quietly_unless_they_are_to_be_written(self):
        ends = {"a": (0, 3), "b": (3, 9), "c": (9, 16), "d": (16, 21), "none": (21, 21)}
        data = bytes(range(21))
        path = self.put("m", pack({name: entry(*span) for name, span in ends.items()}, data))
        with self.assertWarnsRegex(gpumem.CopyWarning, "copied 2 .* 13 bytes") as caught:
            load(path, mode="write")
        self.assertEqual((1, __file__), (len(caught.warnings), caught.filename))
        weights = load(path)
        weights.release()
        self.assertEqual(0, self.mount.stat("pinned_bytes"))
        weights.acquire()
        for name in "abcd":
            self.assertEqual(data[slice(*ends[name])], contents(weights, name))
            self.assertEqual(0, weights[name].ptr % 16)
            self.assertEqual(name in "ad", is_inside(weights[name].ptr, weights.buffers[0]))
        weights.close()
        self.eventually(lambda: self.mount.stat("files") == 1)

    def put_shards(self, folder="model", fill=b"1"):
        for name in "ab":
            self.put(f"{folder}/{name}.safetensors", pack({name: entry(0, 16)}, fill * 16))
        self.put_index({"a": "a.safetensors", "b": "b.safetensors"}, folder)
        return self.dev / folder

    def put_index(self, weight_map, folder="model"):
        self.put(f"{folder}/{INDEX}", json.dumps({"weight_map": weight_map}).encode())

    def test_shards_sleep_and_wake_together(self):
        folder = self.put_shards()
        self.assertEqual(["a", "b"], list(load(folder / INDEX)))
        weights = load(folder)
        weights.release()
        gpumem.evict(folder)
        weights.acquire()
        self.assertEqual([b"1" * 16] * 2, [contents(weights, name) for name in "ab"])

        weights.release()
        os.truncate(folder / "b.safetensors", 1)
        with self.fails(errno.ESTALE, "b.safetensors"):
            weights.acquire()
        self.assertEqual([True, True], [buffer.released for buffer in weights.buffers])

    def test_a_folder_replaced_in_mid_load_is_not_mixed(self):
        old, new = self.put_shards(), self.put_shards("next", b"2")
        read_header = gpumem._checkpoint.read_header

        def swap_then_read(*arguments):
            if new.exists():
                old.rename(self.dev / "old")
                new.rename(old)
                (self.dev / "old/b.safetensors").unlink()
            return read_header(*arguments)

        with unittest.mock.patch("gpumem._checkpoint.read_header", swap_then_read):
            weights = load(old)
        self.assertEqual([b"2" * 16] * 2, [contents(weights, name) for name in "ab"])

    def test_the_index_decides_between_shards(self):
        folder = self.put_shards()
        for overlay in ("0.safetensors", "z.safetensors"):
            self.put(f"model/{overlay}", pack({"b": entry(0, 16), "c": entry(16, 32)}, b"2" * 32))
            for home, fill in (overlay, b"2"), ("b.safetensors", b"1"):
                self.put_index({"a": "b.safetensors", "b": home, "c": overlay})
                self.put(
                    "model/b.safetensors", pack({"a": entry(0, 16), "b": entry(16, 32)}, b"1" * 32)
                )
                self.assertEqual(fill * 16, contents(load(folder), "b"))

    def test_a_variants_index_is_taken_only_if_it_is_the_one_choice(self):
        folder = self.put_shards()
        for name in "ab":
            shard = f"model.fp16-0000{name.encode()[0] % 32}-of-00002.safetensors"
            (folder / f"{name}.safetensors").rename(folder / shard)
        self.put_index(dict(zip("ab", sorted(path.name for path in folder.glob("*-of-*")))))
        (folder / INDEX).rename(folder / "model.safetensors.index.fp16.json")
        self.assertEqual(["a", "b"], list(load(folder)))
        self.put("model/model.bf16.safetensors", GOOD)
        with self.fails(errno.EINVAL, "name one file"):
            load(folder)

    def test_a_folder_in_another_format_is_named_as_such(self):
        for file, words in ("model.onnx", "ONNX"), ("pytorch_model.bin", "gpumem.load()"):
            with self.fails(errno.ENOENT, file, words):
                load(self.put(f"{file}.d/{file}", b"x").parent)

    def test_a_file_saved_by_the_first_release_loads(self):
        sample = tap.SRCDIR / "tests/python/samples/released.safetensors"
        weights = load(self.put("m", sample.read_bytes()))
        self.assertEqual({"format": "pt", "note": "kept"}, weights.metadata)
        self.assertIs(weights["grid"], weights["tied"])
        self.assertEqual(struct.pack("12f", *range(12)), contents(weights, "grid"))
        self.assertEqual(struct.pack("q", 7), contents(weights, "step"))
        self.assertEqual(b"\0\1\2", contents(weights, "odd"))

    def test_a_folder_of_links_means_their_targets(self):
        blob, snapshot = self.put("blobs/1", GOOD), self.dev / "snapshot"
        snapshot.mkdir()
        for name, target in ("m", "../blobs/1"), ("all", "../blobs"), ("self", "."):
            (snapshot / name).symlink_to(target)
        gpumem.pin(snapshot)
        self.assertTrue(gpumem.stat(blob).pin)
        gpumem.unpin(snapshot)
        gpumem.evict(snapshot)
        self.assertEqual("swapped", gpumem.stat(blob).state)
        for target, code in ("nowhere", errno.ENOENT), (self.mount.log, errno.EXDEV):
            (snapshot / "z").symlink_to(target)
            for action in gpumem.pin, gpumem.prefetch, gpumem.evict, gpumem.working_set:
                with self.fails(code, snapshot / "z"):
                    action(snapshot)
            self.assertEqual("swapped", gpumem.stat(blob).state)
            (snapshot / "z").unlink()

    def test_an_index_from_an_editor_is_read(self):
        folder = self.put_shards()
        text = json.dumps(json.loads((folder / INDEX).read_text()), indent=1).replace("\n", "\r\n")
        for encoding in ("utf-8-sig", "utf-16"):
            (folder / INDEX).write_bytes(text.encode(encoding))
            self.assertEqual(["a", "b"], list(load(folder)))

    def test_bad_folders(self):
        folder = self.put_shards()
        self.put("model/twin.safetensors", (folder / "a.safetensors").read_bytes())
        (folder / "link.safetensors").symlink_to("../../blobs/0123")
        for weight_map, code, words in (
            ({"a": "gone.safetensors"}, errno.ENOENT, "missing shard"),
            ({"a": "link.safetensors"}, errno.ENOENT, "cp -rL"),
            ({"z": "a.safetensors"}, errno.EINVAL, "tensor 'z' here, but it is missing"),
            ({"a": "a.safetensors", "b": "twin.safetensors"}, errno.EINVAL, "'b' here, but"),
            ({"a": "../model/a.safetensors"}, errno.EINVAL, "inside the folder"),
            ({"a": str(folder / "a.safetensors")}, errno.EINVAL, "inside the folder"),
            ({"a": "a\0"}, errno.EINVAL, "inside the folder"),
            ({"a": 1}, errno.EINVAL, "weight_map"),
            ({}, errno.EINVAL, "empty"),
        ):
            self.put_index(weight_map)
            with self.subTest(weight_map), self.fails(code, folder, words):
                load(folder)
        (folder / INDEX).unlink()
        with self.fails(errno.EINVAL, "name one file"):
            load(folder)
        with self.fails(errno.EINVAL, "model-00001-of-00002"):
            load(self.put("part/model-00001-of-00002.safetensors", GOOD).parent)
        with self.fails(errno.ENOENT, "no .safetensors file"):
            load(self.dev)
        with self.fails(errno.ENODEV, self.mount.log):
            load(self.mount.log)
        with self.fails(errno.EINVAL, "not a shard index; name the model's folder"):
            load(self.put("model/config.json", b"{}"))

    def test_a_wrong_path_gets_a_remedy(self):
        file, folder = self.put("a", GOOD), self.put("folder/a", GOOD).parent
        loop = self.dev / "loop"
        loop.symlink_to("loop")
        write = functools.partial(gpumem.attach, writable=True)
        create = functools.partial(gpumem.create, size=1)
        save = functools.partial(gpumem.save_safetensors, {})
        files = gpumem.attach, write, gpumem.stat
        readers = *files, load, gpumem.pin, gpumem.evict, gpumem.working_set
        for calls, path, code, words in (
            (readers, self.dev / "absent", errno.ENOENT, "gpumem load"),
            (readers, self.dev / "absent/a", errno.ENOENT, "gpumem load"),
            ((create, save), self.dev / "absent/a", errno.ENOENT, "make it first"),
            ((*files, save), folder, errno.EISDIR, "name a file in it"),
            ((save,), f"{folder}/", errno.EISDIR, "name a file in it"),
            ((save,), self.dev, errno.EISDIR, "name a file in it"),
            ((*readers, create, save), file / "a", errno.ENOTDIR, "check the path"),
            ((*readers, create, save), loop, errno.ELOOP, "check where"),
            ((*readers, create, save), self.dev / ("a" * 256), errno.ENAMETOOLONG, "shorten"),
        ):
            for call in calls:
                with self.subTest(call=call, path=path), self.fails(code, words):
                    call(path)
        with self.assertRaisesRegex(TypeError, "and then the path; not a str"):
            gpumem.save_safetensors(str(file), {})

    def test_bad_files(self):
        for data, words in (
            (b"", "truncated"),
            (GOOD[:5], "truncated"),
            (GOOD[:40], "truncated"),
            (GOOD[:-1], "truncated"),
            (GOOD + b"x", "belong to no tensor"),
            ((100_000_001).to_bytes(8, "little") + b"{}", "limit of 100 MB"),
            (LFS, "git lfs pull"),
            (b"PK\x03\x04\0\0\x08\x08", "torch.save"),
            (b"\x08\x07\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
            (b"\x89HDF\r\n\x1a\n", "HDF5"),
            (b"\x80\x02\x8a\nl\xfc\x9cF", "pickle"),
            (b"<!DOCTYPE html>", "web page"),
            (pack(b"{\xff}"), "UTF-8"),
            (pack(b"{"), "not valid JSON"),
            (pack(b"[" * 200_000), "nested"),
            (pack([]), "not a JSON object"),
            (pack({"__metadata__": {"a": 1}}), "__metadata__"),
            (pack({"a": 1}), "needs a dtype"),
            (pack({"a": entry(0, 1, dtype="F7")}, b"x"), "'F7' is unknown"),
            (pack({"a": entry(0, 1, dtype=[])}, b"x"), "is unknown"),
            (pack({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "overlap"),
            (pack({"a": entry(2, 4)}, bytes(4)), "belong to no tensor"),
            (pack({"a": entry(2**64, 2**64 + 4)}, bytes(4)), "out of range"),
            (pack({"a": entry(-4, 0)}), "not a range"),
            (pack({"a": entry(4, 0, [4])}, bytes(4)), "not a range"),
            (pack({"a": entry(0, 4.0, [4])}, bytes(4)), "not a range"),
            (pack({"a": entry(0, 4, [5])}, bytes(4)), "takes 5 bytes"),
            (pack({"a": entry(0, 4, [-2, -2])}, bytes(4)), "not a count"),
            (pack({"a": entry(0, 1, [True])}, bytes(1)), "not a count"),
            (pack({"a": entry(0, 0, [2**32, 2**32])}), "overflows"),
            (pack({"a": entry(0, 0, [0, 2**62, 4])}), "overflows"),
            (pack({"a": entry(0, 1, [1] * 65)}, bytes(1)), "limit is 64"),
            (pack({"a": entry(0, 1, [3], "F4")}, bytes(1)), "end on a byte"),
        ):
            path = self.put("bad.safetensors", data)
            with self.subTest(words):
                with self.assertRaises(gpumem.FormatError) as caught:
                    load(path)
                self.assertEqual(str(path), caught.exception.filename)
                self.assertIn(words, str(caught.exception))

    def test_no_mutation_of_a_header_points_outside_the_file(self):
        rng, accepted = random.Random(5), 0
        for _ in range(400):
            data = bytearray(GOOD)
            for _ in range(rng.randint(1, 2)):
                data[rng.randrange(len(GOOD) - 64)] = rng.choice(b'0123456789-e.,:[]{}" \0\xff')
            try:
                weights = load(self.put("m", bytes(data)))
            except gpumem.FormatError:
                continue
            with weights:
                accepted += 1
                self.assertLessEqual(max(v.offset + v.nbytes for v in weights.values()), len(data))
        self.assertTrue(0 < accepted < 200)


class Saving(Case):
    def test_stock_safetensors_reads_it(self):
        numpy, stock = tap.need("numpy"), tap.need("safetensors.numpy")
        grid = numpy.arange(64, dtype="f4").reshape(8, 8)
        arrays = {
            "odd": numpy.arange(3, dtype="u1"),
            "grid": grid,
            "turned": grid.T,
            "row": grid[0],
            "big-endian": numpy.arange(4, dtype=">i4"),
            "empty": numpy.zeros((0, 2)),
            "also empty": numpy.zeros((0, 2)),
        }
        path = self.dev / "m.safetensors"
        self.addCleanup(os.umask, os.umask(0o027))
        gpumem.save_safetensors({**arrays, "tied": grid[:]}, path, {"step": "7"})
        self.assertEqual(0o640, path.stat().st_mode & 0o777)
        seen = stock.load(path.read_bytes())
        self.assertEqual(set(arrays), set(seen))
        for name, array in arrays.items():
            numpy.testing.assert_array_equal(seen[name], array)
        weights = load(path)  # with no warning, though "odd" came first
        self.assertIs(weights["grid"], weights["tied"])
        self.assertEqual({"format": "pt", "step": "7"}, weights.metadata)

    def test_replacing_leaves_readers_of_the_old_file_alone(self):
        path = self.put("m.safetensors", GOOD)
        old = load(path)
        gpumem.save_safetensors({"renamed": old["b"]}, path)
        self.assertEqual(bytes(range(32)), contents(old, "a"))
        new = load(path)
        self.assertEqual(("float32", (4, 2)), (new["renamed"].dtype, new["renamed"].shape))
        self.assertEqual(bytes(range(32, 64)), contents(new, "renamed"))
        gpumem.save_safetensors({}, path)
        self.assertEqual({}, load(path))

    def test_replacing_keeps_the_pin_the_sharing_and_the_mode(self):
        path = self.put("m.safetensors", GOOD)
        tensors = {"w": load(self.put("source", GOOD))["b"]}
        for pin, share, mode in (b"1", b"readers", 0o640), (b"0", b"writers", 0o404):
            os.setxattr(path, "user.gpumem.pin", pin)
            os.setxattr(path, "user.gpumem.share", share)
            path.chmod(mode)
            gpumem.save_safetensors(tensors, path)
            seen = [os.getxattr(path, f"user.gpumem.{name}") for name in ("pin", "share")]
            self.assertEqual([pin, share, mode], [*seen, path.stat().st_mode & 0o777])
            self.assertEqual(["w"], list(load(path)))

    def test_a_failure_changes_nothing(self):
        path = self.put("m.safetensors", GOOD)
        with gpumem.create(self.dev / "hog", 40 * MIB) as hog:
            with self.fails(errno.ENOSPC, path):
                gpumem.save_safetensors({"w": hog}, path)
            small = {"w": hog.view("uint8", 4)}
            with self.fails(errno.ENOENT, "absent"):
                gpumem.save_safetensors(small, self.dev / "absent/m")
            for tensors in ({"w": [1]}, {1: hog}, {"w": hog.view("complex128", 1)}):
                self.assertRaises(TypeError, gpumem.save_safetensors, tensors, path)
            self.assertRaises(TypeError, gpumem.save_safetensors, small, path, {"step": 7})
            self.eventually(lambda: self.mount.stat("files") == 2)
        self.assertEqual(GOOD, path.read_bytes())


if __name__ == "__main__":
    tap.main()
