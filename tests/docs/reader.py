"""Does what a page's blocks say, on a tiny scale and without Ray."""

import inspect
import itertools
import os
import re
import shlex
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import yaml

import orchestra
from orchestra.cli import build_parser, main
from orchestra.cli.command import configured
from orchestra.config.merge import flat_settings
from orchestra.runs.settings import configure
from tests.own_workload.helpers import Notebook
from tests.support import ROOT, program

# Commands that start something too large or too slow to start again, and the test that does.
TESTED_BY = {
    "ray job submit": "tests/on_ray/test_jobs.py",
    "ray start": "tests/on_ray/test_jobs.py",
    "sbatch": "tests/deploy/test_slurm.py",
    "kubectl apply -k": "tests/deploy/test_api_server.py",
}
# Commands that no test runs, and why. Their syntax, and the project's files in them, are checked.
NOT_RUN = {
    "bash .ci/run": "it is what runs these tests",
    "docker build": "it needs Docker and a registry",
    "export AWS_ACCESS_KEY_ID": "it needs the reader's own keys",
    "export RAY_AUTH_MODE": "it needs a running KubeRay cluster",
    "kind load": "it needs Docker",
    "kubectl create secret": "it needs a Kubernetes cluster",
    "kubectl logs": "it needs a running pod",
    "kubectl port-forward": "it needs a running pod",
    "pip install": "it needs a package index",
    "python benchmarks/finetuning.py": "it trains for half an hour, on data that is not shipped",
    "python -m benchmarks.to_loss": "it trains for ten minutes, on data that is not shipped",
    "python benchmarks/probes.py": "it trains for minutes, on data that is not shipped",
    "ray get-auth-token": "it writes to the home directory",
}
HERE = {
    "cluster.address": "none",
    "cluster.workers": 1,
    "cluster.min_workers": 1,
    "train.batch_size": 4,
}
BRIEF = {"train.epochs": None, "train.steps": 2, "optim.warmup": 0, "eval.max_rows": 4}
BRIEF_TUNING = {"train.steps": 2}
AT_MOST = {
    "data.length": 32,
    "model.width": 8,
    "model.layers": 1,
    "model.heads": 2,
    "model.linear_width": 8,
}
PROJECT_PATH = re.compile(r"(benchmarks|configs|examples|jobs|k8s|orchestra|slurm|tests|\.ci)/\S*")
_ELSEWHERE = re.compile(r"(^|[=\[,])((/mnt/orchestra)?/data/|(s3|gs)://lab/|/)")
_TRAINING_VERBS = "pretrain", "prepare", "estimate"
_USING_VERBS = ("doctor", "evaluate", "embed", "probe", "finetune", "predict")
_SHOWN_ONLY = ("text", "csv", "tsv", "json")


def commands(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


def listed(words, table):
    return next((start for start in table if " ".join(words).startswith(start)), None)


def shrinking(config):
    """The settings that make a run last a moment."""
    given = flat_settings(config)
    keys = [k for k in AT_MOST if given.get(k) and not (config.run.init_from and "model." in k)]
    small = {key: min(given[key], AT_MOST[key]) for key in keys}
    return (
        HERE
        | BRIEF
        | small
        | ({"data.length": 4000} if given.get("data.features") == "waveform" else {})
    )


class Reader:
    def __init__(self, monkeypatch, runs):
        """`runs` has finished runs by their names in the manual."""
        self._runs, self._longer = runs, itertools.count(2, 2)
        self.notebook = Notebook(monkeypatch).run("from dataclasses import dataclass")
        self.notebook.names.update({name: run.path for name, run in runs.items()})
        for verb in (*_TRAINING_VERBS, *_USING_VERBS):
            monkeypatch.setattr(orchestra, verb, partial(_call_small, getattr(orchestra, verb)))

    def follow(self, language, text):
        if name := re.match(r"# ([\w-]+\.(py|yaml))\n", text):
            Path(name[1]).write_text(text)
        if language == "sh":
            subprocess.run([program("bash"), "-n"], input=text, text=True, check=True)
            for words in commands(text):
                self._command(words)
        elif language == "python":
            self._python(text)
        elif language == "yaml":
            self._yaml(text, name and name[1])
        else:
            assert language in _SHOWN_ONLY, f"Tag the block sh, python, yaml or {_SHOWN_ONLY}"

    def _python(self, text):
        self.notebook.run(text)
        for value in self.notebook.names.values():
            if isinstance(value, type) and orchestra.Workload in value.__bases__:
                unknown = [
                    n for n in vars(value) if n[0] != "_" and n not in dir(orchestra.Workload)
                ]
                assert not unknown, "Orchestra would never call these"

    def _yaml(self, text, name):
        if name == "env.yaml":
            from ray.runtime_env import RuntimeEnv

            fields = yaml.safe_load(text.replace("/path/to/checkout", str(ROOT)))
            assert RuntimeEnv(**fields).keys() <= RuntimeEnv.known_fields
        else:
            Path(recipe := name or "unnamed.yaml").write_text(text)
            self._command(["orchestra", "pretrain", recipe])

    def _command(self, words):
        assert not {"&&", "||", ";"} & {*words}, "Give each command a line of its own"
        for word in filter(PROJECT_PATH.fullmatch, words):
            assert (ROOT / word).exists(), word
        match words:
            case [*command, ">", file]:
                with open(file, "w") as output, redirect_stdout(output):
                    self._command(command)
            case ["orchestra", *rest] | ["python", "-m", "orchestra", *rest]:
                self._orchestra(rest)
            case ["python", "jobs/pretrain.py", *rest]:
                self._orchestra(["pretrain", *rest])
            case ["sbatch", *rest]:
                self._orchestra(["pretrain", *rest[rest.index("slurm/pretrain.sbatch") + 1 :]])
            case ["ray", "job", "submit", *rest]:
                _parse_as_ray_does(["job", "submit"], rest)
                self._command(rest[rest.index("--") + 1 :])
            case ["ray", verb, *rest]:
                _parse_as_ray_does([verb], rest)
                assert listed(words, TESTED_BY | NOT_RUN), f"Nothing covers {words}"
            case ["make", *rest]:
                subprocess.run([program("make"), "--dry-run", *rest], cwd=ROOT, check=True)
                for variable in (word.partition("=")[0] for word in rest if "=" in word):
                    assert f"$({variable})" in (ROOT / "Makefile").read_text()
            case ["python", "-m", "tests.pileup.simulate" as module, *rest]:
                command = [sys.executable, "-m", module, *map(os.path.abspath, self._local(rest))]
                subprocess.run(command, cwd=ROOT, check=True)
            case _:
                assert listed(words, TESTED_BY | NOT_RUN), f"Nothing covers {words}"

    def _orchestra(self, words):
        words, (_, verbs), more = self._local(words), build_parser(), {}
        if words[0] in _TRAINING_VERBS:
            more = shrinking(configured(verbs[words[0]].parse_intermixed_args(words[1:])).config)
            if any(word.startswith("train.steps=") for word in words):  # It may go on from a run.
                more["train.steps"] = next(self._longer)
        elif words[0] in _USING_VERBS:
            more = HERE | (BRIEF_TUNING if words[0] == "finetune" else {})
        words += [f"{key}={'null' if value is None else value}" for key, value in more.items()]
        assert main(words) == 0, shlex.join(words)

    def _local(self, words):
        """RUN_DIR becomes a run that suits the input. Buckets and `/` become this directory."""
        text = " ".join(words)
        kind = "CELL" if ".h5ad" in text else "AUDIO" if "recordings" in text else "GENOME"
        runs = {"RUN_DIR": f"{kind}_RUN", "OTHER_RUN_DIR": "AUDIO_RUN"}
        words = [re.sub(r"hf://([^@]*).*", r"hub/\1", word) for word in words]  # Small stand-ins.
        return [self._runs[runs[w]].path if w in runs else _ELSEWHERE.sub(r"\1", w) for w in words]


def _call_small(verb, *arguments, **options):
    call = inspect.signature(verb).bind(*arguments, **options)
    given, more = call.arguments.get("settings") or {}, HERE
    if verb.__name__ in _TRAINING_VERBS:
        more = shrinking(configure(arguments[0], given).config)
    elif verb.__name__ == "finetune":
        more = HERE | BRIEF_TUNING
    call.arguments["settings"] = given | more
    return verb(*call.args, **call.kwargs)


def _parse_as_ray_does(verbs, arguments):
    with warnings.catch_warnings(action="ignore"):  # Ray Serve's, which this imports.
        from ray.scripts.scripts import cli as command

    for verb in verbs:
        command = command.commands[verb]
    command.make_context("ray", list(arguments))
