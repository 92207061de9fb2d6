# SPDX-License-Identifier: Apache-2.0
"""Compiles libgpumem into the package. That takes a C compiler and libc's headers, nothing more.

A distribution that ships libgpumem sets GPUMEM_LINK_FROM to the folder that holds libgpumem.so, and
the package then links to that.
"""

import os
import re
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

HERE = Path(__file__).resolve().parent
CARRIED = "carried"  # where a source distribution keeps what it needs of the repository
TOP = HERE / CARRIED if (HERE / CARRIED).is_dir() else HERE.parent
LINK_FROM = os.environ.get("GPUMEM_LINK_FROM")

VERSION = re.search(r"AC_INIT\(.*, \[(.*)\]\)", (TOP / "configure.ac").read_text())[1]
OWN = [TOP / "python/dlpack.c", TOP / "python/use.c"]
SOURCES = [
    *sorted(path for path in TOP.glob("lib/*.c") if not path.name.startswith("plan")),
    TOP / "cuda/driver.c",
    *OWN,
]
HEADERS = [
    *TOP.glob("include/*.h"),
    *TOP.glob("lib/*.h"),
    *TOP.glob("common/*.h"),
    TOP / "cuda/abi.h",
    TOP / "cuda/driver.h",
    *TOP.glob("python/*.h"),
]


class BuildLibrary(build_ext):
    """Builds a plain shared library for ctypes, which no Python version is tied to."""

    def get_ext_filename(self, name):
        return str(Path(*name.split(".")).with_suffix(".so"))

    def build_extension(self, extension):
        # Named only now, since setuptools refuses to list files from outside this folder.
        extension.sources = list(map(str, OWN if LINK_FROM else SOURCES))
        extension.depends = list(map(str, HEADERS))
        super().build_extension(extension)


class SelfContainedSources(sdist):
    def make_release_tree(self, base_dir, files):
        super().make_release_tree(base_dir, files)
        for path in (*SOURCES, *HEADERS, TOP / "configure.ac", TOP / "LICENSE"):
            copy = Path(base_dir, CARRIED, path.relative_to(TOP))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


setup(
    version=VERSION,
    cmdclass={"build_ext": BuildLibrary, "sdist": SelfContainedSources},
    ext_modules=[
        Extension(
            "gpumem._libgpumem",
            sources=[],
            include_dirs=[str(TOP)],
            define_macros=[("_GNU_SOURCE", "1"), ("PACKAGE_VERSION", f'"{VERSION}"')],
            extra_compile_args=["-std=gnu11", "-pthread"],
            # Its calls stay inside it, even in a process that has another libgpumem.
            extra_link_args=["-pthread", "-Wl,-Bsymbolic"],
            libraries=["gpumem" if LINK_FROM else "dl"],
            library_dirs=[LINK_FROM] if LINK_FROM else [],
        )
    ],
)
