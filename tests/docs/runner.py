# SPDX-License-Identifier: Apache-2.0
"""Running one example, among the files and programs that a reader would have."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
import textwrap
import unittest
from importlib.util import find_spec
from pathlib import Path

import tap
from pages import Example

HERE = Path(__file__).resolve().parent
MODEL = os.environ.get("GPUMEM_TEST_MODEL", "")
MOUNT = "gpumemfs /gpumem -o driver=emu,emu_memory=24G 2>/dev/null"
COMPILE = (
    "cc -std=gnu11 -D_GNU_SOURCE -Wall -Werror -Wfatal-errors -pthread -I. -I.source"
    " -o example example.c build/tests/libharness.a $(pkg-config --cflags --libs gpumem)"
)
# A reader takes a moment over the next line, in which a program in the background gets going.
PAUSE = "until [[ -e /tmp/started.$! ]]; do kill -0 $!; sleep 0.02; done"


def _script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def _link(folder: Path, *targets: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        (folder / target.name).symlink_to(target)


def _install(prefix: Path) -> None:
    """As "make install" would, but by links: that may relink what other suites are running."""
    built, source = tap.BUILDDIR, tap.SRCDIR
    _link(prefix / "bin", built / "fs/gpumemfs", built / "tools/gpumem")
    _link(prefix / "include", *source.glob("include/gpumem*.h"))
    _link(prefix / "lib", *built.glob("lib/.libs/libgpumem.so*"))
    _link(prefix / "lib/gpumemfs/emu", *built.glob("cuda/emu/.libs/libcuda.so*"))
    home = "/example/.local"
    places = {"libdir": f"{home}/lib", "includedir": f"{home}/include"}
    template = (source / "lib/gpumem.pc.in").read_text()
    (prefix / "gpumem.pc").write_text(re.sub(r"@(\w+)@", lambda m: places.get(m[1], ""), template))
    _script(prefix / "bin/sudo", '#!/bin/sh\nexec "$@"\n')
    _script(prefix / "bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')


def _furnish(work: Path) -> None:
    _install(work / ".local")
    (work / ".source").symlink_to(tap.SRCDIR)
    (work / "python").symlink_to(tap.SRCDIR / "python")
    (work / "build").symlink_to(tap.BUILDDIR)
    sources = (path for path in tap.SRCDIR.glob("examples/*.*") if path.name[0] != ".")
    _link(work / "examples", *sources, tap.BUILDDIR / "examples/plan_arena")
    for name in ("train.py", "solver", "program"):
        _script(work / name, f"#!{sys.executable}\n{(HERE / 'program.py').read_text()}")
    size = 16 << 20
    header = json.dumps({"w": {"dtype": "F32", "shape": [2048, 2048], "data_offsets": [0, size]}})
    prefix = len(header).to_bytes(8, "little") + header.encode()
    (work / "model.safetensors").write_bytes(prefix + bytes(size))
    if MODEL:
        (work / "models").mkdir()
        (work / "models/gpt2").symlink_to(os.path.realpath(MODEL))


def _sandbox(work: Path, *command: str) -> subprocess.CompletedProcess[str]:
    kept = [tap.SRCDIR, tap.BUILDDIR, sys.prefix, sys.base_prefix, site.getuserbase(), MODEL]
    kept = [os.path.realpath(path) for path in kept if os.path.isdir(path)]
    environment = {
        "HOME": "/example",
        "LC_ALL": "C.UTF-8",
        "PATH": f"/example/.local/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": "/example/.local/lib",
        "PKG_CONFIG_PATH": "/example/.local",
        "PYTHONPATH": "/example/python",
        "PYTHONUSERBASE": site.getuserbase(),
        "GPUMEM_PYTHON_LIBRARY": str(tap.BUILDDIR / "python/.libs/_libgpumem.so"),
    }
    return subprocess.run(
        ["bash", HERE / "sandbox", work, *kept, "--", *command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def lack() -> str | None:
    """Why no example can run here."""
    if tap.SANITIZER:
        return "the examples' programs cannot load a library built with a sanitizer"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "no FUSE: cannot open /dev/fuse"
    user = ["--map-root-user"] if os.geteuid() else []
    probe = ["unshare", *user, "--net", "--pid", "--fork", "--mount-proc", "true"]
    refused = subprocess.run(probe, capture_output=True, check=False).returncode
    return "no right to make namespaces" if refused else None


def steps(example: Example) -> list[tuple[str, str]]:
    """The commands of a console example, each with what it is shown to print."""
    found = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", example.text, re.MULTILINE)
    if not example.text.startswith("$ "):
        raise ValueError(f"{example}: a console example begins with '$ '")
    return found


def _shell(text: str) -> str:
    text = re.sub(r"(?m)^(gpumem run .* &)( +#.*)?$", rf"\1 {PAUSE}", text)
    # "set -e" overlooks a failure to the left of &&.
    return re.sub(r"(?m)^(.* && .*[^\\|&\n])$", r"\1\n(exit $?)", text)


def _console(example: Example, work: Path) -> str:
    lines = []
    for number, (command, shown) in enumerate(steps(example)):
        if (file := re.fullmatch(r"cat ([\w.]+)", command)) and not (work / file[1]).exists():
            (work / file[1]).write_text(shown)
        lines.append(f"{{\n{_shell(command)}\n}} >.printed.{number} 2>&1")
    return "\n".join(lines)


def _c_program(example: Example) -> str:
    if "within" in example.marks:
        around = (HERE / "around" / example.marks["within"]).read_text()
        return around.replace("\t/* EXAMPLE */", textwrap.indent(example.text, "\t"))
    declared = re.match(r"struct (\w+) \{", example.text)
    if not declared:
        return example.text
    # It must be laid out as in the header.
    real, shown = f"struct {declared[1]}", "struct shown"
    code = re.sub(r"/\*.*?\*/", "", example.text)
    same = [f"sizeof({real}) == sizeof({shown})"] + [
        f"offsetof({real}, {field}) == offsetof({shown}, {field})"
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", code)
    ]
    checks = "".join(f"_Static_assert({check});\n" for check in same)
    return f"#include <gpumem.h>\n{code.replace(real, shown)}{checks}int main(void) {{}}\n"


def _commands(example: Example, work: Path) -> str:
    if example.language == "python":
        (work / "example.py").write_text(example.text)
        return "python -W error::UserWarning example.py"
    if example.language == "c":
        (work / "example.c").write_text(_c_program(example))
        return f"{COMPILE}\n./example"
    return _console(example, work) if example.language == "console" else _shell(example.text)


def _has(thing: str) -> bool:
    return bool(MODEL if thing == "gpt2" else shutil.which(thing) or find_spec(thing))


def _tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.splitlines())


def run(case: unittest.TestCase, example: Example) -> None:
    """Fail the case unless each command succeeds, and prints what the page shows."""
    needs = example.marks.get("needs", "").split() + ["cc"] * (example.language == "c")
    if missing := [thing for thing in needs if not _has(thing)]:
        case.skipTest(f"no {', '.join(missing)}")
    with tempfile.TemporaryDirectory(prefix="gpumem-test.") as scratch:
        work = Path(scratch).resolve()
        _furnish(work)
        mounts = re.search(r"^(\$ )?(sudo )?gpumemfs .*/gpumem\b", example.text, re.MULTILINE)
        script = [
            "set -eu -o pipefail",
            "trap 'echo \"status $?: $BASH_COMMAND\"' ERR",
            "" if mounts else MOUNT,
            _shell(example.marks.get("before", "")),
            _commands(example, work),
            _shell(example.marks.get("after", "")),
        ]
        done = _sandbox(work, "bash", "-c", "\n".join(script))
        files = sorted(work.glob(".printed.*"), key=lambda file: int(file.suffix[1:]))
        printed = [file.read_text(errors="replace") for file in files]
    case.assertEqual(0, done.returncode, f"{example}\n{done.stdout}{''.join(printed)}")
    if example.language == "console":
        for (command, shown), seen in zip(steps(example), printed):
            pattern = ".*".join(map(re.escape, _tidy(shown).split("...")))
            if not re.fullmatch(pattern, _tidy(seen), re.DOTALL):
                case.fail(f"{example}: {command}\nshows:\n{shown}but printed:\n{seen}")
