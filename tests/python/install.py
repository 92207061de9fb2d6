# SPDX-License-Identifier: Apache-2.0
"""What pip builds needs nothing else of ours."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import tap
from rig import Case


class Install(Case):
    def setUp(self):
        if not all(map(find_spec, ("setuptools", "wheel", "pip"))):
            self.skipTest("no setuptools, wheel or pip")
        if not shutil.which("cc") or not (tap.SRCDIR / "python/dlpack.c").exists():
            self.skipTest("no compiler, or no C sources")
        super().setUp()

    def run_python(self, *arguments, cwd, **variables):
        env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and "GPUMEM_" not in k}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=cwd, env={**env, **variables}, capture_output=True
        )
        self.assertEqual(0, done.returncode, (done.stdout + done.stderr).decode())
        return done.stdout.decode()

    def test_a_source_distribution_installs_and_works_alone(self):
        scratch = self.mount.scratch
        tree, site = scratch / "tree", scratch / "site"
        for folder in ("common", "include", "lib", "cuda", "python"):
            skipped = shutil.ignore_patterns("build", "*.egg-info", ".*", "*.o")
            shutil.copytree(tap.SRCDIR / folder, tree / folder, ignore=skipped)
        for file in ("configure.ac", "LICENSE"):
            shutil.copy(tap.SRCDIR / file, tree)
        subprocess.run(["chmod", "-R", "u+w", tree], check=True)
        code = "import sys, setuptools.build_meta as b; b.build_sdist(sys.argv[1])"
        self.run_python("-c", code, scratch, cwd=tree / "python")
        shutil.rmtree(tree)

        (archive,) = scratch.glob("gpumem-*.tar.gz")
        offline = "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile"
        pip = "-m", "pip", "install", *offline, "--target", site, archive
        self.run_python(*pip, cwd=scratch, CFLAGS="-O0 -g0")
        self.assertTrue((site / "gpumem/py.typed").exists())
        code = "import gpumem, sys; print(gpumem.__version__, gpumem.attach(sys.argv[1]).read())"
        seen = self.run_python("-S", "-c", code, self.put("a", b"hi"), cwd=site)
        version = archive.name.removeprefix("gpumem-").removesuffix(".tar.gz")
        self.assertEqual(f"{version} b'hi'\n", seen)


if __name__ == "__main__":
    tap.main()
