# SPDX-License-Identifier: Apache-2.0
"""Compare cuda/abi*.h with NVIDIA's headers, by compiling one probe against each."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path

import tap

ABI = tap.SRCDIR / "cuda/abi.h"
CC = shlex.split(os.environ.get("CC", "cc"))


def find_header(name: str) -> Path:
    """Look in a toolkit, then in NVIDIA's wheels, then among the system's headers."""
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(root, "include") for root in roots if root]
    folders += [folder for site in sys.path for folder in Path(site).glob("nvidia/*/include")]
    for folder in [*folders, Path("/usr/include")]:
        if (folder / name).exists():
            return folder / name
    raise unittest.SkipTest(f"no {name}: set CUDA_HOME, or install NVIDIA's wheel")


def members(body: str) -> Iterator[str]:
    """The members of a struct, with those of a struct inside it as ``outer.inner``."""
    for inner, name in re.findall(r"(?:\{([^}]*)\} )?(\w+)(?:\[\d+\])?;", body):
        if name == "reserved":  # later versions name parts of it
            continue
        yield name
        yield from (f"{name}.{member}" for member in members(inner))


def facts(abi: str, prefix: str) -> list[str]:
    """An expression for every constant, size, alignment and offset whose name has the prefix."""
    found = sorted(set(re.findall(rf"\b({prefix.upper()}\w*_[A-Z0-9_]+)(?: =| \(| 0x)", abi)))
    for kind, body, name in re.findall(r"^typedef (\w+) \{(.*?)^\} (\w+);", abi, re.M | re.S):
        if name.startswith(prefix):
            found += [f"sizeof({name})", f"_Alignof({name})"]
            for member in members(body) if kind == "struct" else ():
                found += [f"offsetof({name}, {member})", f"sizeof((({name} *)0)->{member})"]
    return found


def declarations(abi: str, prefix: str, result: str) -> Iterator[str]:
    """Assertions that the functions exist with our signatures, and our plain typedefs again."""
    for name, parameters in re.findall(rf"X\(({prefix.lower()}\w+), (\([^)]*\))\)", abi):
        same = f"__builtin_types_compatible_p(__typeof__({name}), {result} {parameters})"
        yield f'#undef {name}\n_Static_assert({same}, "{name}");'
    yield from re.findall(rf"^typedef [^{{\n]*\b(?i:{prefix})\w+[^{{\n]*;", abi, re.M)


def probe(preamble: str, expressions: list[str]) -> list[str]:
    """Each expression with its value, or else the compiler's complaints."""
    prints = "".join(f'printf("%s = %lld\\n", "{e}", (long long)({e}));\n' for e in expressions)
    source = f"#include <stddef.h>\n#include <stdio.h>\n{preamble}\nint main(void) {{\n{prints}}}"
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/probe"
        command = [*CC, "-std=gnu11", "-w", "-xc", "-", "-o", program]
        built = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if built.returncode:
            return built.stderr.splitlines()
        return subprocess.check_output([program], text=True).splitlines()


def differences(abi: str, header: str, prefix: str, result: str, switch: str) -> list[str]:
    """What NVIDIA's header says otherwise. Its ``switch`` declares older symbols too."""
    abi = re.sub(r"/\*.*?\*/|\\\n", "", abi, flags=re.S)
    expressions = facts(abi, prefix)
    theirs = [f"#define {switch}", f'#include "{find_header(header)}"']
    ours = probe(abi, expressions)
    if len(ours) != len(expressions):
        return ours
    seen = probe("\n".join([*theirs, *declarations(abi, prefix, result)]), expressions)
    return [line for line in seen if line not in ours]


def cuda_differences(abi: str) -> list[str]:
    return differences(abi, "cuda.h", "CU", "CUresult", "__CUDA_API_VERSION_INTERNAL")


class Abi(unittest.TestCase):
    def setUp(self) -> None:
        if not shutil.which(CC[0]) or not ABI.exists():
            self.skipTest("no C compiler, or no source tree")
        more = ABI.with_name("abi_programs.h").read_text()
        self.abi = ABI.read_text() + more.replace('#include "cuda/abi.h"', "")

    def need_cuda_13(self) -> None:
        if not re.search(r"#define CUDA_VERSION (1[3-9]|[2-9]\d)\d{3}", self.cuda_h()):
            self.skipTest("cuda.h is older than 13.0, and lacks some of the error codes")

    def cuda_h(self) -> str:
        return find_header("cuda.h").read_text(errors="replace")

    def test_cuda(self) -> None:
        self.need_cuda_13()
        self.assertEqual([], cuda_differences(self.abi))

    def test_no_name_is_an_outdated_one(self) -> None:
        ours = set(re.findall(r"X\((cu\w+),", self.abi))
        renamed = set(re.findall(r"#define (cu\w+) +\S*\1_v\d", self.cuda_h()))
        self.assertIn("cuMemAlloc", renamed)
        self.assertEqual(set(), {name for name in ours & renamed if f"{name}_v2" not in ours})

    def test_nvml(self) -> None:
        switch = "NVML_NO_UNVERSIONED_FUNC_DEFS"
        self.assertEqual([], differences(self.abi, "nvml.h", "nvml", "nvmlReturn_t", switch))

    def test_mistakes_are_noticed(self) -> None:
        self.need_cuda_13()
        for right, wrong, clue in [
            ("NOT_READY = 600", "NOT_READY = 601", "CUDA_ERROR_NOT_READY"),
            ("REGISTER_PORTABLE 0x01", "REGISTER_PORTABLE 0x02", "CU_MEMHOSTREGISTER_PORTABLE"),
            ("unsigned short usage", "unsigned char usage", "allocFlags.usage"),
            ("(CUdeviceptr address))", "(unsigned int address))", "cuMemFree_v2"),
            ("typedef int CUdevice", "typedef long CUdevice", "CUdevice"),
        ]:
            with self.subTest(wrong):
                self.assertIn(clue, "\n".join(cuda_differences(self.abi.replace(right, wrong))))


if __name__ == "__main__":
    tap.main()
