# SPDX-License-Identifier: Apache-2.0
"""Compare preload/classes.h and preload/driver.h with NVIDIA's cuda.h."""

import collections
import re
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

import tap
from emu import abi

CLASSES = tap.SRCDIR / "preload/classes.h"

# A function with one of these in its name or its parameters has to do with device memory...
NAMES = r"Launch(?!HostFunc)|Memcpy|Memset|Cpy|(Wait|Write)Value|MemOp|TensorMap|Decompress"
NAMES += r"|Graph(Upload|Instantiate|ExecUpdate)|BeginCapture|CtxCreate(?<!GreenCtxCreate)|Bind"
PARAMETERS = r"\b(CUdeviceptr|CUmemGenericAllocationHandle) \w"
# ... unless it only reads a node, or is about memory that is never ours.
EXCUSED = r"NodeGetParams|cuMemFree$|MemFreeNode|MemAddressReserve|cuMulticast(AddDevice|Unbind)"


def classes(text):
    lists = re.findall(r"#define GM_(\w+)\(X\)((?:.*\\\n)*.*)", text)
    return {name: re.findall(r"X\((cu\w+)", body) for name, body in lists if name != "FOREIGN"}


def declared(header):
    """Each function of a cuda.h in each of its spellings, with its parameters."""
    found = {}
    for switch in ("PLAIN", "CUDA_API_PER_THREAD_DEFAULT_STREAM", "__CUDA_API_VERSION_INTERNAL"):
        command = [*abi.CC, "-E", "-P", f"-D{switch}", "-xc", header]
        text = subprocess.check_output(command, text=True, errors="replace")
        found.update(re.findall(r"\bCUresult\s+(cu\w+)\s*\(([^)]*)\)", text))
    found.pop("cuGetProcAddress_v2_ptsz", None)  # an inline function
    return found


def mistakes(text, functions):
    lists = classes(text)
    counts = collections.Counter(name for names in lists.values() for name in names)
    found = [f"{name} has no class" for name in functions if not counts[name]]
    found += [f"{name} has {count} classes" for name, count in counts.items() if count > 1]
    for name in set(lists["HARMLESS"]) & set(functions):
        touches = re.search(NAMES, name) or re.search(PARAMETERS, functions[name])
        if touches and not re.search(EXCUSED, name):
            found.append(f"{name} is not harmless")
    return found


class Classes(unittest.TestCase):
    def setUp(self):
        if not shutil.which(abi.CC[0]) or not CLASSES.exists():
            self.skipTest("no C compiler, or no source tree")
        self.text = CLASSES.read_text()
        self.functions = declared(abi.find_header("cuda.h"))
        self.assertGreater(len(self.functions), 500)

    def test_every_function_has_the_right_class(self):
        self.assertEqual([], mistakes(self.text, self.functions))
        for wheels in (h for site in sys.path for h in Path(site).glob("nvidia/*/include/cuda.h")):
            self.assertEqual([], mistakes(self.text, declared(wheels)))

    def test_taking_a_hook_away_is_noticed(self):
        for name in ("cuMemAlloc_v2", "cuStreamBeginCapture_v2", "cuMemsetD2D8_v2_ptds"):
            without = self.text.replace(f"X({name})", "").replace(f"X({name},", "")
            self.assertEqual([f"{name} has no class"], mistakes(without, self.functions))

    def test_each_hook_is_exported(self):
        library = tap.BUILDDIR / "preload/.libs/libgpumem-run.so"
        listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        lists = classes(self.text)
        hooks = {name for kind in lists if kind != "HARMLESS" for name in lists[kind]}
        self.assertEqual(hooks, set(re.findall(r" (cu\w+)$", listing, re.M)))

    def test_calling_a_launch_harmless_is_noticed(self):
        moved = self.text.replace("X(cuLaunchKernel)", "")
        moved = moved.replace("X(cuInit)", "X(cuInit) X(cuLaunchKernel)")
        self.assertEqual(["cuLaunchKernel is not harmless"], mistakes(moved, self.functions))

    def test_generic_hooks_can_pass_their_arguments_as_words(self):
        lists = classes(self.text)
        names = {*lists["GATED"], *lists["CAPTURING"], *lists["FIRMING"], *lists["ROOMY"]}
        header = abi.find_header("cuda.h").read_text(errors="replace")
        structs = set(
            re.findall(r"^typedef (?:struct|union)[^;{]*\{.*?^\} *(\w+);", header, re.M | re.S)
        )
        by_value = {"float", "double", *structs, *(re.sub(r"_v\d$", "", name) for name in structs)}
        self.assertIn("CUipcMemHandle", by_value)
        by_value.remove("CUmemLocation")  # two ints, which make one word
        for name in names & set(self.functions):
            parameters = self.functions[name].split(",")
            self.assertLessEqual(len(parameters), 16, name)
            words = {word for one in parameters if "*" not in one for word in one.split()}
            self.assertEqual(set(), words & by_value, name)

    def test_the_prototypes_are_nvidias(self):
        ours = (tap.SRCDIR / "preload/driver.h").read_text()
        ours = ours[ours.index("enum {") : ours.index("#define GM_REAL_FUNCTIONS")]
        for name in set(re.findall(r"X\((cu\w+)", ours)) - set(self.functions):
            ours = ours.replace(f"X({name},", "Y(newer,")
        self.assertEqual([], abi.cuda_differences(f"#include <stdint.h>\n{ours}"))


if __name__ == "__main__":
    tap.main()
