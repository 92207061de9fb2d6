# SPDX-License-Identifier: Apache-2.0
"""A container that is given the mount by the file that gpumem cdi prints."""

import json
import os
import shutil
import signal
import subprocess
import unittest
from pathlib import Path

import tap
from cluster import programs, rig
from cluster.rig import count, fact, run, until

rig.enter("podman", "runc", "conmon", "ip")

GPUMEM, DAEMON = tap.BUILDDIR / "tools/gpumem", tap.BUILDDIR / "fs/gpumemfs"
ROOT = Path("/mnt/gpu/gpumem")
PODMAN = [
    *("podman", "--runtime", shutil.which("runc"), "--conmon", shutil.which("conmon")),
    *("--cgroup-manager=cgroupfs", "--events-backend=none"),
]


def setUpModule():
    policy = rig.WORK / "policy.json"
    policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    run(*PODMAN, "load", "--signature-policy", policy, "-i", rig.ARCHIVE)
    Path("/run/cdi").mkdir()


class Device(unittest.TestCase):
    def mount(self, options=""):
        ROOT.mkdir(parents=True, exist_ok=True)
        command = [DAEMON, ROOT, "-o", f"driver=emu,size=64M{options}"]
        subprocess.run(command, stderr=subprocess.DEVNULL, check=True)

    def tearDown(self):
        run(*PODMAN, "rm", "--all", "--force", "--time=0")
        run("umount", "-f", "-l", ROOT)
        shutil.rmtree(ROOT.parent)

    def start(self, *command):
        Path("/run/cdi/gpumem.json").write_text(run(GPUMEM, "cdi", ROOT))
        flags = ["--device=gpumem.io/mount=all", "--network=none", "--user=2001", "--ulimit=host"]
        return run(*PODMAN, "run", "--detach", *flags, rig.IMAGE, *command)

    def assert_going_on(self, container, line):
        before = until(lambda: run(*PODMAN, "logs", container))
        until(lambda: run(*PODMAN, "logs", container) != before)
        self.assertEqual({line}, set(run(*PODMAN, "logs", container).splitlines()))

    def test_a_container_gets_the_next_mount_too(self):
        self.mount()
        container = self.start("sleep", "inf")
        script = "import gpumem; gpumem.create('/mnt/gpu/gpumem/dev0/made', 4).write(b'four')"
        for _ in range(2):
            run(*PODMAN, "exec", container, "python3", "-c", script)
            self.assertEqual("four", (ROOT / "dev0/made").read_text())
            self.assertIn("made", run(*PODMAN, "exec", container, "gpumem", "ls", ROOT))
            os.kill(fact(ROOT, "pid"), signal.SIGKILL)
            until(lambda: run("stat", "-f", ROOT, check=False).returncode)
            run(DAEMON, ROOT, "-o", "driver=emu")

    def test_a_mount_among_other_files_is_given_alone_and_outlasts_restarts(self):
        self.mount(",supervise,share=readers")
        programs.write_model(ROOT / "dev0/ones")
        (ROOT.parent / "private").touch()
        container = self.start("python3", "-c", programs.SERVER, "dev0/ones", "dev0")
        self.assert_going_on(container, str(programs.MODEL_BYTES))
        self.assertEqual("gpumem", run(*PODMAN, "exec", container, "ls", ROOT.parent))
        refused = run(
            *PODMAN, "exec", "--user=0", container, "gpumem", "restart", ROOT, check=False
        )
        self.assertIn("cannot reach its supervisor", refused.stderr)
        run(GPUMEM, "restart", ROOT)
        os.kill(fact(ROOT, "pid"), signal.SIGKILL)
        until(lambda: fact(ROOT, "restarts") == 2)
        self.assert_going_on(container, str(programs.MODEL_BYTES))

    def test_it_refuses_to_give_away_a_crowded_folder(self):
        self.mount(f",socket={rig.WORK}/socket")
        for path, clue in (ROOT, "a folder of its own"), (ROOT / "dev0", "takes a mount point"):
            refused = run(GPUMEM, "cdi", path, check=False)
            self.assertEqual((1, ""), (refused.returncode, refused.stdout))
            self.assertIn(clue, refused.stderr)

    def test_swappable_programs_take_turns(self):
        self.mount()
        worker = ["gpumem", "run", "--swappable", "--", "python3", "-c", programs.WORKER, "40"]
        containers = [self.start(*worker, ROOT / "dev0/done") for _ in range(2)]
        until(lambda: count(ROOT, "swap_in_bytes") > 80 << 20)
        (ROOT / "dev0/done").touch()
        self.assertEqual("0\n0", run(*PODMAN, "wait", *containers))


if __name__ == "__main__":
    tap.main(timeout=200)
