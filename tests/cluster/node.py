# SPDX-License-Identifier: Apache-2.0
"""A Kubernetes cluster of one node, inside the sandbox."""

import json
import os
import secrets
import shutil
from pathlib import Path

from cluster.rig import ARCHIVE, IMAGE, WORK, run, start, until

ADDRESS = "10.99.0.1"
RUNTIME = "unix:///run/containerd/containerd.sock"


def write(name, content):
    path = WORK / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def start_containerd():
    ipam = {"type": "host-local", "subnet": "10.98.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    plugins = [{"type": "ptp", "ipam": ipam}]
    write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": plugins})
    config = f"""
        version = 2
        [plugins."io.containerd.internal.v1.opt"]
        path = "{WORK}/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        [plugins."io.containerd.grpc.v1.cri".cni]
        bin_dir = "{Path(shutil.which("cnitool")).parent.parent}/lib/cni"
        conf_dir = "{WORK}/cni"
        """
    start("containerd", "containerd", "--config", write("containerd.toml", config))


def start_control_plane():
    token, key = secrets.token_hex(), WORK / "accounts.key"
    run("openssl", "genrsa", "-out", key)
    server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    os.environ["KUBECONFIG"] = str(write("kubeconfig", config))
    start("etcd", "etcd", "--data-dir", WORK / "etcd")
    start(
        "apiserver",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={ADDRESS}",
        f"--cert-dir={WORK}/certificates",
        f"--token-auth-file={write('tokens', f'{token},admin,1,system:masters')}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://test",
        "--allow-privileged",
        "--endpoint-reconciler-type=none",
        "--kubelet-preferred-address-types=InternalIP",
    )
    until(lambda: run("kubectl", "get", "--raw", "/readyz") == "ok")
    common = [f"--kubeconfig={WORK}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
    start("scheduler", "kube-scheduler", *common)
    start(
        "controllers",
        "kube-controller-manager",
        *common,
        f"--root-ca-file={WORK}/certificates/apiserver.crt",
        f"--flex-volume-plugin-dir={WORK}/plugins",
        "--pvclaimbinder-sync-period=1s",
    )


def start_kubelet():
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": RUNTIME,
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "nodeStatusUpdateFrequency": "2s",
        "featureGates": {"KubeletInUserNamespace": True},
        "resolvConf": "",
        "volumePluginDir": f"{WORK}/plugins",
    }
    start(
        "kubelet",
        "kubelet",
        f"--config={write('kubelet.json', config)}",
        f"--kubeconfig={WORK}/kubeconfig",
        f"--node-ip={ADDRESS}",
        "--hostname-override=node",
    )


def start_cluster():
    run("ip", "address", "add", ADDRESS, "dev", "lo")
    start_containerd()
    start_control_plane()
    run("ctr", "-n", "k8s.io", "images", "import", ARCHIVE)
    start_kubelet()
    until(lambda: run("kubectl", "wait", "--for=condition=Ready", "node/node"))
