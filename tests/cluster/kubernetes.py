# SPDX-License-Identifier: Apache-2.0
"""The Helm chart on a real cluster of one node. Its cases share that, and run in order."""

import json
import os
import signal
import unittest
import urllib.request
from pathlib import Path

import tap
from cluster import node, programs, rig
from cluster.rig import count, fact, run, until

rig.enter("kubelet", "kube-apiserver", "etcd", "containerd", "helm", "cnitool", "openssl", "ip")

CHART = tap.SRCDIR / "system/helm/gpumemfs"
ROOT = Path("/mnt/gpu/gpumem")
MODEL = "dev0/models/ones"
USERS = {"red": 2001, "blue": 2002}
TIMEOUT = f"--timeout={rig.PATIENCE}s"
VALUES = {
    "image": rig.IMAGE,
    "options": {"driver": "emu", "size": "64M", "swap": "256M", "threads": 5},
    "handoverSeconds": rig.PATIENCE,
    "namespaces": [{"name": name, "userId": uid, "folder": True} for name, uid in USERS.items()],
    "models": [{"source": "/models/ones", "name": MODEL}],
    "volumes": [{"name": "models", "hostPath": {"path": "/mnt/models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
    "runtimeClassName": "",
}


def helm(verb, *more, **settings):
    values = node.write("values.json", VALUES)
    return run("helm", verb, "gpumemfs", CHART, "-nkube-system", "-f", values, *more, **settings)


def pod(namespace, name, *command, uid=None, **context):
    """As docs/containers.md has it."""
    uid = uid or USERS[namespace]
    container = {
        "name": "main",
        "image": rig.IMAGE,
        "command": command,
        "env": [{"name": "GPUMEM_ROOT", "value": str(ROOT)}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            **context,
        },
        "volumeMounts": [
            {"name": "gpumem", "mountPath": "/mnt/gpu", "mountPropagation": "HostToContainer"}
        ],
    }
    spec = {
        "securityContext": {
            "runAsUser": uid,
            "runAsGroup": uid,
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "gpumem", "persistentVolumeClaim": {"claimName": "gpumem"}}],
    }
    metadata = {"name": name, "namespace": namespace}
    return json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def create(manifest, *more, **settings):
    return run("kubectl", "create", "-f-", *more, input=manifest, **settings)


def serve(namespace, name):
    create(pod(namespace, name, "python3", "-c", programs.SERVER, MODEL, f"dev0/{namespace}"))


def lines(namespace, name):
    return run("kubectl", "logs", "-n", namespace, name).splitlines()


def daemon_pods():
    return json.loads(run("kubectl", "get", "pods", "-nkube-system", "-ojson"))["items"]


def daemon_logs():
    return run("kubectl", "logs", "-nkube-system", "-lapp.kubernetes.io/name=gpumemfs", "-cdaemon")


def inside(namespace, name, *command, **settings):
    return run("kubectl", "exec", "-n", namespace, name, "--", *command, **settings)


def on_node(*command):
    return inside("kube-system", "daemonset/gpumemfs", *command)


class Chart(unittest.TestCase):
    def test_values_that_would_not_be_honoured_are_refused(self):
        for setting, clue in [
            ("option.size=1G", "option"),
            ("options.socket=/x", "socket"),
            ('namespaces=[{"name":"a"}]', "needs its userId"),
            ('namespaces=[{"name":"a","userId":5},{"name":"b","userId":5}]', "has its userId"),
            ('namespaces=[{"name":"a","userId":5},{"name":"a","userId":6}]', "listed twice"),
        ]:
            how = "--set-json" if "[" in setting else "--set"
            self.assertIn(clue, helm("template", how, setting, check=False).stderr)

    def test_options_reach_the_daemon_whole(self):
        options = '{"swap_dir":"/a,b","nr_inodes":3000000,"noatime":true,"sync_copies":false}'
        text = helm("template", "--set-json", f"options={options}")
        for word in "noatime", "nr_inodes=3000000", "size=50%", r"swap_dir=/a\\\\,b":
            self.assertIn(rf":\"{word}\"", text)
        self.assertNotIn("sync_copies", text)


class Cluster(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        programs.write_model(Path("/mnt/models/ones"))
        node.start_cluster()
        run("kubectl", "label", "node", "node", "nvidia.com/gpu.present=true")
        for name in USERS:
            run("kubectl", "create", "namespace", name)
            run("kubectl", "label", "ns", name, "pod-security.kubernetes.io/enforce=restricted")
        helm("install", "--wait", TIMEOUT)
        (ROOT / "dev0/kept").write_text("whole")
        for name in USERS:
            serve(name, "server")

    def assert_serving(self, namespace, name="server"):
        before = len(until(lambda: lines(namespace, name)))
        until(lambda: len(lines(namespace, name)) > before)
        self.assertEqual({str(programs.MODEL_BYTES)}, set(lines(namespace, name)))

    def assert_nothing_lost(self):
        until(lambda: len(daemon_pods()) == 1)
        self.assertEqual("whole", (ROOT / "dev0/kept").read_text())
        for name in USERS:
            self.assert_serving(name)

    def test_1_two_users_compute_on_one_copy(self):
        for name in USERS:
            self.assert_serving(name)
        self.assertLess(count(ROOT, "used_bytes"), 2 * programs.MODEL_BYTES)
        rows = on_node("gpumem", "who", "-noPOD,UID", "--raw", ROOT / MODEL).splitlines()
        self.assertEqual({f"{name}/server {uid}" for name, uid in USERS.items()}, set(rows))

    def test_2_a_successor_attaches_with_no_load(self):
        handle = os.getxattr(ROOT / MODEL / "model.safetensors", "user.gpumem.handle")
        run("kubectl", "delete", "pod", "-nblue", "server")
        serve("blue", "server")
        self.assert_serving("blue")
        self.assertEqual(
            handle, os.getxattr(ROOT / MODEL / "model.safetensors", "user.gpumem.handle")
        )
        self.assertEqual(0, count(ROOT, "swap_in_bytes"))

    def test_3_namespaces_are_kept_apart(self):
        secret = ROOT / "dev0/red/secret"
        inside("red", "server", "sh", "-c", f"echo 1 >{secret}")
        denied = inside("blue", "server", "cat", secret, check=False)
        self.assertIn("Permission denied", denied.stderr)
        for thief in (
            pod("blue", "thief", "true", uid=USERS["red"]),
            pod("blue", "thief", "true", runAsUser=USERS["red"]),
            pod("blue", "thief", "true", runAsGroup=USERS["red"]),
        ):
            self.assertIn("runAsGroup 2002, and no other", create(thief, check=False).stderr)
        unlisted = create(pod("default", "thief", "true", uid=USERS["red"]), check=False)
        self.assertIn("cannot use a claim named gpumem", unlisted.stderr)
        extra = json.loads(pod("blue", "x", "true", runAsUser=USERS["red"]))["spec"]["containers"]
        patch = json.dumps({"spec": {"ephemeralContainers": [{**extra[0], "name": "thief"}]}})
        command = [
            "patch",
            "-nblue",
            "pod/server",
            "--subresource=ephemeralcontainers",
            "-p",
            patch,
        ]
        self.assertIn("and no other", run("kubectl", *command, check=False).stderr)
        self.assertFalse(
            inside("blue", "server", "ls", "/run/gpumemfs-private", check=False).stdout
        )

    def test_4_programs_that_do_not_fit_together_both_finish(self):
        done = ROOT / "dev0/done"
        for name in USERS:
            worker = ["python3", "-c", programs.WORKER, "40", str(done)]
            create(pod(name, "worker", "gpumem", "run", "--swappable", "--", *worker))
        until(lambda: count(ROOT, "swap_in_bytes") > 80 << 20)
        listing = on_node("gpumem", "who")
        done.touch()
        for name in USERS:
            self.assertIn(f"{name}/worker", listing)
            finished = "--for=jsonpath={.status.phase}=Succeeded"
            run("kubectl", "wait", finished, "-n", name, "pod/worker", TIMEOUT)
            self.assertEqual({"right"}, set(lines(name, "worker")))

    def test_5_metrics_can_be_scraped(self):
        address = daemon_pods()[0]["status"]["podIP"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}:9477/metrics") as reply:
            self.assertIn(b"\ngpumem_used_bytes{", reply.read())

    def test_6_pods_do_not_notice_an_upgrade_or_a_kill(self):
        (old,) = daemon_pods()
        helm("upgrade", "--set", "options.size=80M", "--wait", TIMEOUT)
        until(lambda: old["metadata"]["name"] not in str(daemon_pods()))
        self.assertEqual((1, 80 << 20), (fact(ROOT, "restarts"), count(ROOT, "limit_bytes")))
        self.assert_serving("red")
        os.kill(fact(ROOT, "pid"), signal.SIGKILL)
        until(lambda: fact(ROOT, "restarts") == 2)
        self.assert_nothing_lost()
        statuses = daemon_pods()[0]["status"]["containerStatuses"]
        self.assertEqual([0, 0], [status["restartCount"] for status in statuses])

    def test_7_a_rollback_takes_the_mount_back_from_a_pod_that_is_not_ready(self):
        options = (ROOT / "sys/options").read_text()
        inside("blue", "server", "mkdir", ROOT / "dev0/blues")
        models = [
            {"source": "/models/missing", "name": "dev0/missing"},
            {"source": "/models/ones", "name": "dev0/blues/ones"},
            {"source": "/models/ones", "name": MODEL, "pin": True},
        ]
        changes = r"options.delete=kill,options.user_size\.2001=200M"
        helm("upgrade", "--set", changes, "--set-json", f"models={json.dumps(models)}")
        until(lambda: os.getxattr(ROOT / MODEL / "model.safetensors", "user.gpumem.pin") == b"1")
        until(lambda: "dev0/blues is a link, or is not root's" in daemon_logs())
        self.assertEqual([], os.listdir(ROOT / "dev0/blues"))
        self.assertIn("\nuser_size.2001 ", (ROOT / "sys/options").read_text())
        run("helm", "rollback", "gpumemfs", "-nkube-system")
        self.assert_nothing_lost()
        self.assertEqual(options, (ROOT / "sys/options").read_text())

    def test_8_a_deleted_pod_hands_over_to_its_replacement(self):
        run("kubectl", "delete", "pods", "--all", "-nkube-system")
        run("kubectl", "wait", "--for=condition=Ready", "pods", "--all", "-nkube-system", TIMEOUT)
        self.assert_nothing_lost()

    def test_9_changes_that_need_a_new_mount_are_refused(self):
        supervisor = fact(ROOT, "supervisor")
        for setting, clue in [
            ("options.threads=false", "only a new mount can do without threads"),
            ("hostPath=/mnt/other", "hostPath cannot change"),
        ]:
            helm("upgrade", "--set", setting, check=False)
            until(lambda clue=clue: clue in daemon_logs())
        self.assertEqual(supervisor, fact(ROOT, "supervisor"))
        helm("upgrade", "--set", "handoverSeconds=1", "--wait", TIMEOUT)  # for the next case
        self.assert_nothing_lost()

    def test_last_uninstalling_leaves_no_mount(self):
        self.assertIn(f" {ROOT} ", Path("/proc/self/mounts").read_text())
        for name in USERS:
            run("kubectl", "delete", "pods", "--all", "-n", name, "--wait=false")
        run("helm", "uninstall", "gpumemfs", "-nkube-system", "--wait")
        until(lambda: not daemon_pods())
        self.assertNotIn(f" {ROOT} ", Path("/proc/self/mounts").read_text())


if __name__ == "__main__":
    tap.main(timeout=300)
