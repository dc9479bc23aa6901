"""The overlays as kustomize renders them, and the pods that KubeRay would make of them."""

import copy
import subprocess
from functools import cache

import yaml

from tests.support import ROOT, program

OVERLAYS = sorted(path.name for path in (ROOT / "k8s" / "overlays").iterdir())
VOLUMES = [ROOT / "k8s" / "volumes" / name for name in ("shared", "trial")]


def render(directory):
    done = subprocess.run([program("kubectl"), "kustomize", directory], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return list(yaml.safe_load_all(done.stdout))


@cache
def overlay(name):
    return Manifests(render(ROOT / "k8s" / "overlays" / name))


class Manifests:
    def __init__(self, resources):
        self.resources = resources
        (self.ray,) = self.of_kind("RayJob") + self.of_kind("RayCluster")
        self.job = self.ray["spec"] if self.ray["kind"] == "RayJob" else None
        self.cluster = self.job["rayClusterSpec"] if self.job else self.ray["spec"]
        self.head, self.workers = self.cluster["headGroupSpec"], self.cluster["workerGroupSpecs"]
        self.groups = [self.head, *self.workers]

    def of_kind(self, kind):
        return [resource for resource in self.resources if resource["kind"] == kind]

    def pods(self):
        """With the containers that the operator adds."""
        templates = {group.get("groupName", "head"): group["template"] for group in self.groups}
        if self.job:
            templates["submitter"] = self.job["submitterPodTemplate"]
        templates = copy.deepcopy(templates)
        for group in self.workers:
            spec = templates[group["groupName"]]["spec"]
            spec["initContainers"] = [_beside(spec, "wait-gcs-ready", spec["containers"][0])]
        if self.cluster.get("enableInTreeAutoscaling"):
            spec = templates["head"]["spec"]
            spec["containers"].append(
                _beside(spec, "autoscaler", self.cluster["autoscalerOptions"])
            )
        return {
            name: {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {**template["metadata"], "name": name},
                "spec": template["spec"],
            }
            for name, template in templates.items()
        }

    def head_files(self):
        """What ConfigMaps put in the head's container, by path."""
        spec = self.head["template"]["spec"]
        maps = {one["metadata"]["name"]: one["data"] for one in self.of_kind("ConfigMap")}
        volumes = {
            v["name"]: maps[v["configMap"]["name"]] for v in spec["volumes"] if "configMap" in v
        }
        return {
            f"{mount['mountPath']}/{name}": text
            for mount in spec["containers"][0]["volumeMounts"]
            for name, text in volumes.get(mount["name"], {}).items()
        }


def ray_container(group):
    return group["template"]["spec"]["containers"][0]


def environment(group):
    return {one["name"]: one["value"] for one in ray_container(group)["env"]}


def _beside(spec, name, options):
    given = {key: options[key] for key in ("securityContext", "resources") if key in options}
    return {"name": name, "image": spec["containers"][0]["image"], **copy.deepcopy(given)}
