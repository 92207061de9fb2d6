# SPDX-License-Identifier: Apache-2.0
"""The layers of docs/architecture.md hold, in the sources and in what was built from them.

A new exception belongs in that page, with its reason, as well as here.
"""

from __future__ import annotations

import ast
import graphlib
import re
import unittest
from fnmatch import fnmatchcase

import tap
from tree import product
from tree.product import code, files, includes, layer_of, symbols

# The headers of other layers that a layer, or one file of it, may use.
INTERFACES = {
    "cuda": ["core/backend.h"],
    "cuda/emu": ["cuda/abi_programs.h"],
    "fs": [
        *("core/core.h", "core/lease.h", "core/restart.h", "cuda/gpus.h"),
        *("include/gpumem_ioctl.h", "include/protocol.h", "include/supervisor.h"),
    ],
    "lib": ["cuda/driver.h", *set(files("include")) - {"include/supervisor.h"}],
    "lib/plan.c": ["plan/plan.h", "plan/schedule.h"],
    "lib/plan.h": ["plan/schedule.h"],
    "lib/plan_schedule.c": ["plan/util.h"],
    "tools": ["include/gpumem.h", "include/gpumem_ioctl.h", "include/gpumem_plan.h"],
    "tools/cmd/doctor.c": ["cuda/gpus.h", "include/address.h"],
    "tools/cmd/restart.c": ["include/supervisor.h"],
    "tools/cmd/run.c": ["cuda/locate.h", "include/program.h", "preload/settings.h"],
    "tools/cmd/who.c": ["cuda/driver.h", "cuda/nvml.h"],
    "preload": [
        *("include/gpumem.h", "include/gpumem_ioctl.h", "include/program.h"),
        *("cuda/abi_programs.h", "cuda/driver.h"),
    ],
    "python": ["include/gpumem.h"],
}

# The headers of libraries other than libc, and the layers that may include them.
FOREIGN_HEADERS = {
    "*fuse*.h": ["fs"],
    "cuse*.h": ["fs"],
    "cuda*.h": [],
    "nvml.h": [],
    "Python.h": [],
    "bsd/*": ["core", "fs", "preload"],
    "uthash.h": ["fs", "tools"],
    "systemd/*": ["fs"],
    **{name: ["tools"] for name in ("csv.h", "curses.h", "jansson.h", "libsmartcols.h")},
}

# The files that can tell the emulator from a driver.
KNOW_THE_DRIVER = {
    "cuda/abi.h": "names the emulator's own entry points",
    "cuda/driver.c": "loads it",
    "cuda/driver.h": "loads it",
    "cuda/gpus.c": "loads it, and names it",
    "cuda/nvml.c": "loads the NVML that goes with it",
    "fs/daemon/options.c": "reads driver=",
    "lib/gpu.c": "starts it, and learns whether the CPU can use its pointers",
    "lib/loader.c": "loads it",
    "python/gpumem/_mount.py": "takes the device that DLPack gave a tensor back to its devN",
}

PRINTS = {
    *("stdout", "stderr", "printf", "vprintf", "dprintf", "vdprintf", "puts", "putchar", "perror"),
    *("syslog", "vsyslog", "warn", "warnx", "vwarn", "vwarnx", "gm_log"),
}
EXITS = {"exit", "_exit", "_Exit", "abort", "err", "errx", "error", "raise"}
TAKES_A_PATH = {
    *("open", "openat", "creat", "fopen", "opendir", "stat", "lstat", "statx", "fstatat", "statfs"),
    *(
        "statvfs",
        "access",
        "realpath",
        "readlink",
        "mkdir",
        "mkstemp",
        "rename",
        "unlink",
        "dlopen",
    ),
}
LIBC = {
    "libc",
    "libm",
    "libdl",
    "librt",
    "libpthread",
    "libgcc_s",
    "libasan",
    "libubsan",
    "libtsan",
}
DRIVER_CALL = re.compile(r"\b(?:cu|nvml)[A-Z]\w+")

LIBRARY = "lib/libgpumem.so"
EMULATOR = "cuda/emu/libcuda.so"
CLIENTS = ["tools/gpumem", "preload/libgpumem-run.so", "python/_libgpumem.so"]


def interfaces(file):
    own = INTERFACES.get(layer_of(file), []) + INTERFACES.get(file, [])
    return own if layer_of(file) == "cuda/emu" else own + files("common")


def calls(names, *layers):
    sources = files(*layers, pattern="*.c")
    return [f"{file}: {name}" for file in sources for name in sorted(symbols(file).needed & names)]


def defined_in(*layers):
    return {name for file in files(*layers, pattern="*.c") for name in symbols(file).defined}


def beyond_libc(path):
    return {name for name in product.libraries(path) - LIBC if not name.startswith("ld")}


def python_files():
    return files("python/gpumem", pattern="*.py")


class Includes(unittest.TestCase):
    maxDiff = None

    def test_every_folder_of_c_is_a_layer(self):
        built = re.findall(r"^include (.*)/Makemodule.am", code("Makefile.am"), re.M)
        found = {folder for folder in built if any((tap.SRCDIR / folder).rglob("*.[ch]"))}
        self.assertEqual(set(product.LAYERS), found - {"examples", "tests"})

    def test_layers_meet_only_at_their_interfaces(self):
        strays = [
            f"{file}: {header}"
            for file in files()
            for header in includes(file)
            if (tap.SRCDIR / header).exists() or header.startswith(".")
            if layer_of(header) != layer_of(file) and header not in interfaces(file)
        ]
        self.assertEqual([], strays)

    def test_every_interface_is_in_use(self):
        for user, headers in INTERFACES.items():
            users = files(user) if user in product.LAYERS else [user]
            used = {header for file in users for header in includes(file)}
            self.assertEqual(set(), set(headers) - used, user)

    def test_other_libraries_stay_in_their_layers(self):
        strays = [
            f"{file}: {header}"
            for file in files()
            for header in includes(file)
            for pattern, layers in FOREIGN_HEADERS.items()
            if not (tap.SRCDIR / header).exists()
            if fnmatchcase(header, pattern) and layer_of(file) not in layers
        ]
        self.assertEqual([], strays)


class Objects(unittest.TestCase):
    maxDiff = None

    def test_calls_between_layers_are_declared_in_an_interface(self):
        ours = defined_in() - {"dlsym"}  # the preload library stands in for libc's
        strays = []
        for file in files(pattern="*.c"):
            own = defined_in(layer_of(file))
            offered = {word for header in interfaces(file) for word in product.words(header)}
            strays += [f"{file}: {name}" for name in (symbols(file).needed & ours) - own - offered]
        self.assertEqual([], strays)

    def test_only_programs_print_or_exit(self):
        quiet = "common", "core", "plan", "cuda", "lib", "python"
        self.assertEqual([], calls(PRINTS | EXITS, *quiet))
        asserting = [file for file in files(*quiet) if "assert" in product.words(file)]
        self.assertEqual(["common/lock.h"], asserting)  # in debug builds only

    def test_the_core_knows_no_path(self):
        # It makes a file with no name, in a directory that it was handed open.
        self.assertEqual(["core/mem/chunk.c: openat"], calls(TAKES_A_PATH, "core", "plan"))


class Core(unittest.TestCase):
    maxDiff = None

    def callees(self):
        sources = files("core", pattern="*.c")
        home = {name: file for file in sources for name in symbols(file).defined}
        return {f: {home[name] for name in symbols(f).needed if name in home} for f in sources}

    def test_its_folders_call_only_downwards(self):
        level = ["core/mem", "core/reclaim", "core/io", "core"].index
        upwards = [
            f"{file}: {other}"
            for file, called in self.callees().items()
            for other in called
            if level(other.rpartition("/")[0]) > level(file.rpartition("/")[0])
        ]
        self.assertEqual([], upwards)

    def test_its_files_call_each_other_in_no_circle(self):
        order = list(graphlib.TopologicalSorter(self.callees()).static_order())
        self.assertLess(order.index("core/mem/range.c"), order.index("core/io/write.c"))

    def test_a_function_that_drops_the_lock_says_so(self):
        definition = re.compile(r"^\w[^\n;{}(]*?(\w+)\(([^;{]*)\)\n\{\n(.*?)^\}", re.S | re.M)
        functions = {
            (file, name): (parameters, set(re.findall(r"(?<!>)\b(\w+)\(", body)))
            for file in files("core")
            for name, parameters, body in definition.findall(code(file))
            if "gm_lock(" not in body  # or it is called without the lock
        }
        drops, count = {("", "gm_unlock"), ("", "gm_cond_wait"), ("", "gm_cond_wait_until")}, 0
        while count < len(drops):
            count = len(drops)
            for (file, name), (_, called) in functions.items():
                if any(n in called and (f == file or n.startswith("gm_")) for f, n in drops):
                    drops.add((file, name))
        self.assertIn(("core/io/write.c", "gm_write_piece"), drops)
        silent = [
            name
            for (file, name), (parameters, _) in functions.items()
            if (file, name) in drops and not name.endswith("_unlocks")
            if not re.search(r"struct gm_(op|claim) ", parameters) and name != "gm_unlock"
        ]
        self.assertEqual([], silent)


class Binaries(unittest.TestCase):
    def test_the_library_needs_only_libc(self):
        self.assertEqual(set(), beyond_libc(LIBRARY))

    def test_the_library_exports_only_its_own_functions(self):
        found = product.dynamic_symbols(LIBRARY)
        exported = {name: kind for name, kind in found.items() if kind not in "UwA"}
        self.assertIn("gpumem_open", exported)
        self.assertEqual({}, {n: k for n, k in exported.items() if k != "T" or n[:7] != "gpumem_"})

    def test_the_emulator_needs_only_libc(self):
        self.assertEqual(set(), beyond_libc(EMULATOR))

    def test_nothing_is_linked_to_a_driver(self):
        for path in ("fs/gpumemfs", LIBRARY, *CLIENTS):
            with self.subTest(path):
                self.assertEqual(set(), product.libraries(path) & {"libcuda", "libnvidia-ml"})
        emulated = defined_in("cuda/emu")
        self.assertIn("cuInit", emulated)
        for layer in set(product.LAYERS) - {"cuda/emu"}:
            # The preload library defines some of the same names.
            self.assertEqual([], calls(emulated - defined_in(layer), layer))

    def test_clients_use_the_library_and_the_daemon_does_not(self):
        for path in CLIENTS:
            self.assertIn("libgpumem", product.libraries(path), path)
        self.assertNotIn("libgpumem", product.libraries("fs/gpumemfs"))


class Driver(unittest.TestCase):
    maxDiff = None

    def test_only_its_own_layers_call_it(self):
        others = "core", "plan", "fs", "tools", "python"
        self.assertEqual([], calls({"dlopen", "dlsym", "dlvsym"}, *others))
        named = {name for file in files(*others) for name in DRIVER_CALL.findall(code(file))}
        self.assertEqual(set(), {name for name in named if not name.endswith("_t")})

    def test_only_the_core_calls_the_back_end(self):
        through = re.compile(r"backend(\(.*?\))?(->|\.)\w+\(")
        callers = {layer_of(file) for file in files() if through.search(code(file))}
        self.assertEqual({"core"}, callers)

    def test_few_ask_which_it_is(self):
        asks = re.compile(r'emu_host_pointers|emu_preset|GM_EMU_(MARKER|PRESET)|"emu"|is_emulated')
        sources = [file for file in files() if layer_of(file) != "cuda/emu"] + python_files()
        self.assertEqual(
            sorted(KNOW_THE_DRIVER), sorted(f for f in sources if asks.search(code(f)))
        )


class Python(unittest.TestCase):
    def test_it_reaches_the_daemon_only_through_the_library(self):
        for file in python_files():
            nodes = list(ast.walk(ast.parse(code(file))))
            imported = {a.name for n in nodes if isinstance(n, ast.Import) for a in n.names}
            imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom) and not n.level}
            found = sorted(imported & {"fcntl", "socket", "subprocess", "mmap"})
            found += re.findall(r"libcuda|\bcu[A-Z]\w+\(|setxattr|fcntl\.ioctl", code(file))
            # It locks files, and marks those that the package makes.
            allowed = ["fcntl", "setxattr"] if file == "python/gpumem/_place.py" else []
            self.assertEqual(allowed, found, file)


if __name__ == "__main__":
    product.require()
    tap.main()
