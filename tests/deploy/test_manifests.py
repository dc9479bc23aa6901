"""What the overlays must hold to, beyond what an API server checks."""

import re
import shlex
import tomllib

import pytest

from orchestra.runs.settings import configure
from tests.deploy.manifests import (
    OVERLAYS,
    VOLUMES,
    Manifests,
    environment,
    overlay,
    ray_container,
    render,
)
from tests.support import ROOT

JOBS = [name for name in OVERLAYS if name != "standing"]
every_overlay = pytest.mark.parametrize("name", OVERLAYS)
SPOT_NODES = [
    {"cloud.google.com/gke-spot": "true"},
    {"eks.amazonaws.com/capacityType": "SPOT"},
    {"karpenter.sh/capacity-type": "spot"},
    {"kubernetes.azure.com/scalesetpriority": "spot"},
]


def size(quantity):
    number, unit = re.fullmatch(r"(\d+)(Mi|Gi|)", quantity).groups()
    return int(number) * {"": 1, "Mi": 2**20, "Gi": 2**30}[unit]


def fits(pod, node_labels):
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity")
    return not affinity or any(
        all(
            (node_labels.get(rule["key"]) in rule["values"]) == (rule["operator"] == "In")
            for rule in term["matchExpressions"]
        )
        for term in affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    )


@every_overlay
def test_the_rules_that_only_the_operator_checks(name):
    manifests = overlay(name)
    job, cluster, label = manifests.job, manifests.cluster, manifests.ray["metadata"]["name"]
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", label)
    assert len(label) <= (47 if job else 53)
    assert cluster["authOptions"] == {"mode": "token"}
    # Below 2.52 there are no tokens, and below 2.53 the probes need wget.
    assert tuple(map(int, cluster["rayVersion"].split("."))) >= (2, 53)
    for group in manifests.workers:
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
        assert group["minReplicas"] > 0 or cluster["enableInTreeAutoscaling"]
    for group in manifests.groups:
        assert "resources" not in group  # It would clash with rayStartParams.
        assert group["template"]["spec"].get("restartPolicy", "Never") == "Never"
        assert "RAY_ENABLE_AUTOSCALER_V2" not in map(str.upper, environment(group))
    if cluster.get("enableInTreeAutoscaling"):
        assert cluster["autoscalerOptions"]["version"] == "v2"
        assert manifests.head["template"]["spec"]["automountServiceAccountToken"]
    if job:
        assert job["submissionMode"] == "K8sJobMode"
        assert job["submitterPodTemplate"]["spec"]["restartPolicy"] == "Never"
        assert job["shutdownAfterJobFinishes"]  # The TTL needs it.
        assert not job.keys() & {"deletionStrategy", "clusterSelector", "activeDeadlineSeconds"}


@every_overlay
def test_each_pod_has_limits_shared_memory_and_time_to_save(name):
    manifests = overlay(name)
    for pod in manifests.pods().values():
        for container in pod["spec"]["containers"]:
            assert container["resources"]["limits"].keys() >= {"cpu", "memory"}
    for group in manifests.groups:
        spec, container = group["template"]["spec"], ray_container(group)
        drain_s = int(environment(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 120 <= drain_s < spec["terminationGracePeriodSeconds"]
        mounted = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        (memory,) = [v["emptyDir"] for v in spec["volumes"] if v["name"] == mounted["/dev/shm"]]
        assert memory["medium"] == "Memory"
        store = size(group["rayStartParams"]["object-store-memory"])
        assert store < size(memory["sizeLimit"]) < size(container["resources"]["limits"]["memory"])


@every_overlay
def test_the_head_does_not_train_and_only_spot_workers_need_spot_nodes(name):
    manifests = overlay(name)
    assert manifests.head["rayStartParams"].items() >= {("num-cpus", "0"), ("num-gpus", "0")}
    for role, pod in manifests.pods().items():
        assert fits(pod, {}) == (role != "workers" or name != "spot")
        assert [fits(pod, labels) for labels in SPOT_NODES] == [role == "workers"] * 4


@every_overlay
def test_only_the_operator_gets_in_from_outside(name):
    manifests = overlay(name)
    policies = [policy["spec"] for policy in manifests.of_kind("NetworkPolicy")]
    (main,) = [policy for policy in policies if "Ingress" in policy["policyTypes"]]
    for pod in manifests.pods().values():
        assert main["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    among, operator = main["ingress"]
    assert among == {"from": [{"podSelector": main["podSelector"]}]}
    assert [port["port"] for port in operator["ports"]] == [8265]
    rules = [rule for policy in policies for rule in policy["egress"] if "to" not in rule]
    outward = {port["port"] for rule in rules for port in rule["ports"]}
    assert outward == {"s3": {53, 443}, "spot": {53, 443, 6443}}.get(name, {53})


@pytest.mark.parametrize("name", JOBS)
def test_a_retry_finds_the_same_run_and_the_pods_can_hold_it(name, tmp_path, monkeypatch):
    manifests = overlay(name)
    program, verb, path = shlex.split(manifests.job["entrypoint"])
    assert (program, verb, manifests.job["backoffLimit"] > 0) == ("orchestra", "pretrain", True)
    (recipe := tmp_path / "recipe.yaml").write_text(manifests.head_files()[path])
    monkeypatch.setenv(
        "ORCHESTRA_STORAGE", environment(manifests.head).get("ORCHESTRA_STORAGE", "")
    )
    config = configure(recipe).config
    assert f"name: {config.run.name}\n" in recipe.read_text()

    for group in manifests.groups:
        container, volumes = ray_container(group), group["template"]["spec"]["volumes"]
        claims = {volume["name"] for volume in volumes if "persistentVolumeClaim" in volume}
        shared = [f"{m['mountPath']}/" for m in container["volumeMounts"] if m["name"] in claims]
        shared += ["s3://"] * (
            container.get("envFrom") == [{"secretRef": {"name": "orchestra-s3"}}]
        )
        assert config.run.storage.startswith(tuple(shared))
        assert config.data.path.startswith((*shared, "sample:"))

    (workers,) = manifests.workers
    limits = ray_container(workers)["resources"]["limits"]
    each = int(limits["nvidia.com/gpu" if config.cluster.device == "cuda" else "cpu"])
    assert (config.cluster.workers or 1) <= each * workers["maxReplicas"]
    if config.run.storage.startswith("s3://"):
        assert size(limits["ephemeral-storage"]) > 2 * config.cluster.cache_gb * 1e9


@every_overlay
def test_the_image_has_the_manifests_ray_and_user(name):
    manifests, dockerfile = overlay(name), (ROOT / "Dockerfile").read_text()
    pinned = (ROOT / "constraints.txt").read_text().split()
    assert f"ray=={manifests.cluster['rayVersion']}" in pinned
    pods = [pod["spec"] for pod in manifests.pods().values()]
    (image,) = {container["image"] for pod in pods for container in pod["containers"]}
    gpus = "nvidia.com/gpu" in ray_container(manifests.workers[0])["resources"]["limits"]
    target = "cuda" if gpus else "cpu"
    assert image == f"orchestra:{target}"
    stage = dockerfile.partition(f" AS {target}\n")[2].partition("\nFROM ")[0]
    installs = [line for line in stage.splitlines() if "pip install" in line]
    assert all("constraints.txt" in line for line in installs)
    assert installs[-1].startswith("RUN pip install --constraint constraints.txt")
    assert {f"USER {pod['securityContext']['runAsUser']}" for pod in pods} <= {*stage.splitlines()}


def test_the_build_context_has_what_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in lines
    assert needed | {"pyproject.toml", "constraints.txt"} <= {line[1:] for line in lines}


@pytest.mark.parametrize("name", ["gpu", "standing"])
def test_a_name_prefix_and_a_registry_reach_every_reference(name, tmp_path):
    (tmp_path / "k8s").symlink_to(ROOT / "k8s")
    (tmp_path / "kustomization.yaml").write_text(
        f"resources: [k8s/overlays/{name}]\nnamePrefix: my-\n"
        "images: [{name: orchestra, newName: registry.example/orchestra}]"
    )
    manifests = Manifests(render(tmp_path))
    pods = [pod["spec"] for pod in manifests.pods().values()]
    volumes = [volume for pod in pods for volume in pod.get("volumes", [])]
    claims = [
        v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v
    ]
    assert claims == ["my-orchestra"] * 2
    assert len(manifests.head_files()) == bool(manifests.job)
    images = {container["image"] for pod in pods for container in pod["containers"]}
    assert images == {"registry.example/orchestra:cuda"}


@every_overlay
def test_deleting_an_overlay_leaves_the_volume(name):
    manifests = overlay(name)
    assert manifests.of_kind("PersistentVolumeClaim") == manifests.of_kind("Namespace") == []
    volumes = [v for group in manifests.groups for v in group["template"]["spec"]["volumes"]]
    used = {
        v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v
    }
    for volume in VOLUMES:
        (claim,) = render(volume)
        assert used == (set() if name in ("s3", "spot") else {claim["metadata"]["name"]})
