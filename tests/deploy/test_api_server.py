"""A real kube-apiserver with KubeRay's CRDs, and the restricted profile enforced."""

import gzip
import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.deploy.manifests import OVERLAYS, VOLUMES, overlay, render
from tests.ray_nodes import free_ports
from tests.support import program, shared_file, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    crds = [
        shared_file(f"kuberay-crds/ray.io_{kind}.yaml.gz") for kind in ("rayjobs", "rayclusters")
    ]
    home, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    client, peer, port = free_ports(3)
    subprocess.run([program("openssl"), "genrsa", "-out", home / "key"], check=True)
    (home / "tokens").write_text(f"{token},admin,1,system:masters\n")
    store = f"http://127.0.0.1:{client}"
    etcd = [program("etcd"), f"--data-dir={home}/etcd", f"--listen-client-urls={store}"]
    etcd += [f"--advertise-client-urls={store}", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    options = {
        "etcd-servers": store,
        "cert-dir": home,
        "secure-port": port,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": home / "key",
        "service-account-signing-key-file": home / "key",
        "token-auth-file": home / "tokens",
        "authorization-mode": "RBAC",
        "disable-admission-plugins": "ServiceAccount",
    }
    api_server = [program("kube-apiserver"), *(f"--{k}={v}" for k, v in options.items())]
    command = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    command += [f"--certificate-authority={home}/apiserver.crt", f"--cache-dir={home}/cache"]
    command += ["--kubeconfig=/dev/null"]

    def run(*words, text=""):
        return subprocess.run([*command, *words], input=text, capture_output=True, text=True)

    def eventually(*words, text=""):
        def succeeds():
            assert all(one.poll() is None for one in servers), (home / "log").read_text()[-2000:]
            return run(*words, text=text).returncode == 0

        wait_until(succeeds)

    with ExitStack() as stack:
        log, servers = stack.enter_context((home / "log").open("w")), []
        for server in (etcd, api_server):
            servers.append(stack.enter_context(subprocess.Popen(server, stdout=log, stderr=log)))
            stack.callback(servers[-1].kill)
        eventually("get", "--raw=/readyz")
        for crd in crds:
            text = gzip.decompress(crd.read_bytes()).decode()
            eventually("apply", "--server-side", "--filename=-", text=text)
        eventually("wait", "--for=condition=Established", "crd", "--all")
        eventually("get", "rayjobs,rayclusters")
        eventually("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        # Admission learns of the label a moment later.
        wait_until(lambda: "PodSecurity" in objections(run, [_unconfined_pod()]))
        yield run


def objections(kubectl, resources):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": resources})
    words = "apply", "--server-side", "--dry-run=server", "--validate=strict", "--filename=-"
    done = kubectl(*words, text=text)
    assert done.stderr or done.stdout.count("serverside-applied") == len(resources)
    return done.stderr


def _unconfined_pod():
    head = overlay("spot").pods()["head"]
    (autoscaler,) = head["spec"]["containers"][1:]
    del autoscaler["securityContext"]
    return head


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_overlay_and_each_of_its_pods_are_accepted(kubectl, name):
    assert objections(kubectl, [*overlay(name).resources, *overlay(name).pods().values()]) == ""


def test_the_volumes_are_accepted(kubectl):
    assert [objections(kubectl, render(volume)) for volume in VOLUMES] == ["", ""]


def test_the_server_does_refuse(kubectl):
    assert 'container "autoscaler" must set' in objections(kubectl, [_unconfined_pod()])
    job = overlay("gpu").ray
    misspelt = {**job, "spec": {**job["spec"], "backofLimit": 1}}
    assert "backofLimit" in objections(kubectl, [misspelt])
