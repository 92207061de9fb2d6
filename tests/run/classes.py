# SPDX-License-Identifier: Apache-2.0
"""Compare preload/classes.h and preload/driver.h with NVIDIA's cuda.h."""

import collections
import re
import shutil
import subprocess
import unittest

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


def declared():
    """Each function of cuda.h in each of its spellings, with its parameters."""
    found = {}
    for switch in ("PLAIN", "CUDA_API_PER_THREAD_DEFAULT_STREAM", "__CUDA_API_VERSION_INTERNAL"):
        command = [*abi.CC, "-E", "-P", f"-D{switch}", "-xc", abi.find_header("cuda.h")]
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
        self.functions = declared()
        self.assertGreater(len(self.functions), 500)

    def test_every_function_has_the_right_class(self):
        self.assertEqual([], mistakes(self.text, self.functions))

    def test_taking_any_hook_away_is_noticed(self):
        for kind, names in classes(self.text).items():
            for name in set(names) & set(self.functions) if kind != "HARMLESS" else ():
                without = self.text.replace(f"X({name})", "").replace(f"X({name},", "")
                self.assertEqual([f"{name} has no class"], mistakes(without, self.functions))

    def test_calling_a_launch_harmless_is_noticed(self):
        moved = self.text.replace("X(cuLaunchKernel)", "")
        moved = moved.replace("X(cuInit)", "X(cuInit) X(cuLaunchKernel)")
        self.assertEqual(["cuLaunchKernel is not harmless"], mistakes(moved, self.functions))

    def test_generic_hooks_can_pass_their_arguments_as_words(self):
        lists = classes(self.text)
        names = {*lists["GATED"], *lists["CAPTURING"], *lists["FIRMING"], *lists["ROOMY"]}
        header = abi.find_header("cuda.h").read_text(errors="replace")
        structs = set(re.findall(r"^typedef (?:struct|union)[^;{]*\{.*?^\} *(\w+);", header, re.M | re.S))
        by_value = {"float", "double", *structs, *(re.sub(r"_v\d$", "", name) for name in structs)}
        self.assertIn("CUipcMemHandle", by_value)
        for name in names & set(self.functions):
            parameters = self.functions[name].split(",")
            self.assertLessEqual(len(parameters), 16, name)
            words = {word for one in parameters if "*" not in one for word in one.split()}
            self.assertEqual(set(), words & by_value, name)

    def test_the_prototypes_are_nvidias(self):
        if "cuLogicalEndpointBindMem" not in self.functions:
            self.skipTest("cuda.h is older than 13.3")
        ours = (tap.SRCDIR / "preload/driver.h").read_text()
        ours = ours[ours.index("enum {") : ours.index("#define GM_REAL_FUNCTIONS")]
        self.assertEqual([], abi.cuda_differences(f"#include <stdint.h>\n{ours}"))


if __name__ == "__main__":
    tap.main()
