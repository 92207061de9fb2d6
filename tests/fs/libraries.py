# SPDX-License-Identifier: Apache-2.0
"""Unmodified Python libraries on the mount."""

from __future__ import annotations

import filecmp
import os
import shutil
import unittest
import warnings
from pathlib import Path
from typing import Any

import tap

from fs import mount


def attribute(path: Path, name: str) -> str:
    return os.getxattr(path, f"user.gpumem.{name}").decode()


def evict(path: Path) -> None:
    os.setxattr(path, "user.gpumem.state", b"swapped")


class Libraries(unittest.TestCase):
    def setUp(self) -> None:
        strict = warnings.catch_warnings()
        strict.__enter__()
        self.addCleanup(strict.__exit__)
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)

    def assert_aligned(self, path: Path) -> None:
        with path.open("rb") as file:
            payload = 8 + int.from_bytes(file.read(8), "little")
        self.assertEqual(0, (int(attribute(path, "start")) + payload) % 256)

    def assert_same_tensors(self, expected: dict[str, Any], seen: dict[str, Any]) -> None:
        self.assertEqual(expected.keys(), seen.keys())
        for name, tensor in expected.items():
            self.assertTrue((tensor == seen[name]).all(), name)

    def test_numpy_memmap(self) -> None:
        numpy = tap.need("numpy")
        path = mount.start(self, "size=16M").root / "dev0/array"
        values = numpy.arange(1_000_003, dtype="f4")
        array = numpy.memmap(path, "f4", "w+", shape=values.shape)
        array[:] = values
        array.flush()
        evict(path)
        self.assertEqual(values.tobytes(), path.read_bytes())

        numpy.memmap(path, "f4", "c")[:] = 0
        numpy.memmap(path, "f4", "r+")[::1000] = values[::1000] = -1
        self.assertTrue((values == numpy.memmap(path, "f4", "r")).all())

    def test_numpy_save_and_load(self) -> None:
        numpy = tap.need("numpy")
        path = mount.start(self, "size=16M").root / "dev0/array.npy"
        values = numpy.arange(500_001)
        numpy.save(path, values)
        self.assertTrue((values == numpy.load(path)).all())
        self.assertTrue((values == numpy.load(path, mmap_mode="r")).all())

    def test_safetensors(self) -> None:
        numpy, safetensors = tap.need("numpy"), tap.need("safetensors.numpy")
        mounted = mount.start(self, "size=16M")
        path, outside = mounted.root / "dev0/model", mounted.scratch / "model"
        tensors = {f"layer{i}": numpy.arange(7 + 99_991 * i, dtype="f4") for i in range(5)}
        safetensors.save_file(tensors, path)
        safetensors.save_file(tensors, outside)
        self.assertEqual(outside.read_bytes(), path.read_bytes())
        self.assert_aligned(path)
        self.assert_same_tensors(tensors, safetensors.load_file(path))
        evict(path)
        self.assert_same_tensors(tensors, safetensors.load_file(path))

    def test_shutil(self) -> None:
        mounted = mount.start(self, "size=16M")
        paths = [mounted.scratch / "in", mounted.root / "dev0/a", mounted.root / "dev0/b"]
        paths[0].write_bytes(os.urandom(3_000_001))
        shutil.copy2(paths[0], paths[1])
        shutil.copy2(paths[1], paths[2])
        shutil.move(paths[2], mounted.scratch / "out")
        self.assertEqual(paths[0].read_bytes(), (mounted.scratch / "out").read_bytes())

    def test_sqlite_with_a_shared_log(self) -> None:
        sqlite3 = tap.need("sqlite3")
        path = mount.start(self, "size=16M").root / "dev0/database"
        writer, reader = sqlite3.connect(path), sqlite3.connect(path)
        self.assertEqual(("wal",), writer.execute("pragma journal_mode=wal").fetchone())
        writer.execute("create table t(x)")
        for _ in range(10):
            with writer:
                writer.executemany("insert into t values(randomblob(?))", [(3000,)] * 100)
            evict(path)
        self.assertEqual((1000,), reader.execute("select count(*) from t").fetchone())
        writer.close()
        self.assertEqual(("ok",), reader.execute("pragma integrity_check").fetchone())
        reader.close()

    def test_real_model_twice_in_one_gibibyte(self) -> None:
        safetensors = tap.need("safetensors")
        tap.need("numpy")
        if "GPUMEM_TEST_MODEL" not in os.environ:
            self.skipTest("GPUMEM_TEST_MODEL does not name a folder with GPT-2")
        if tap.SANITIZER:
            self.skipTest("too large for a sanitizer")
        model = Path(os.environ["GPUMEM_TEST_MODEL"], "model.safetensors")
        mounted = mount.start(self, "size=1G,swap=1G")
        a, b = mounted.root / "dev0/a", mounted.root / "dev0/b"
        shutil.copyfile(model, a)
        os.setxattr(a, "user.gpumem.pin", b"1")
        shutil.copyfile(model, b)
        self.assertEqual(["resident", "partial"], [attribute(path, "state") for path in (a, b)])
        self.assertTrue(filecmp.cmp(model, b, shallow=False))
        self.assert_aligned(b)
        with safetensors.safe_open(model, "np") as expected, safetensors.safe_open(b, "np") as seen:
            for name in expected.keys():  # noqa: SIM118 - not a mapping
                self.assertTrue((expected.get_tensor(name) == seen.get_tensor(name)).all(), name)
        a.unlink()
        b.unlink()
        self.assertTrue(
            mount.eventually(
                lambda: not mounted.stat("device_bytes") + mounted.stat("staging_bytes")
            )
        )


if __name__ == "__main__":
    tap.main()
