import html
import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

from orchestra.cli import build_parser, build_workload_parsers, main
from orchestra.cli.workload_commands import workloads_with_commands
from tests.support import ROOT, command_line, journal, run_cli

SMALL = ["train.steps=4", "cluster.address=none", "eval.max_rows=8"]


@pytest.fixture
def cli(capsys):
    def run(*words):
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRA_STORAGE", str(tmp_path / "runs"))
    return tmp_path / "runs"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (b"gene,count\nA,1\n", "FASTA"),
        (b">short\n" + b"ACGT" * 100 + b"\n", "batch"),
    ],
)
def test_bad_input_gets_one_message_before_ray_starts(cli, storage, tmp_path, content, message):
    path = tmp_path / "genome.fa"
    if content is not None:
        path.write_bytes(content)
    status, output, errors = cli("pretrain", "demo", f"data.path={path}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert str(path) in errors
    assert message in errors
    assert not storage.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pretrain", "train.stesp=1"], "'train.steps'"),
        (["pretrain", "hyena"], "'hyenadna'"),
        (["pretrain", "hyenadna"], "data.path"),
        (["pretrain", "workload=no.such:Thing"], "cannot be loaded"),
        (["inspect", "."], "no manifest.json"),
        (["status", "."], "not a run's directory"),
    ],
)
def test_with_json_an_error_is_one_object_too(cli, words, message):
    status, output, errors = cli(*words, "--json")
    assert status == 2
    assert message in errors
    assert message in json.loads(output)["error"]


def test_a_printed_recipe_can_be_edited_and_run(cli, tmp_path):
    listed = json.loads(cli("recipes", "--json")[1])["recipes"]
    assert {"demo", "hyenadna"} <= listed.keys()
    (tmp_path / "mine.yaml").write_text(cli("recipes", "demo")[1])
    mine = cli("prepare", tmp_path / "mine.yaml", "cluster.address=none", "--json")[1]
    assert mine == cli("prepare", "demo", "--json")[1]


def test_inspect_decodes_rows_and_keeps_a_users_text_as_text(cli, storage, tmp_path):
    path = tmp_path / "genome.fa"
    path.write_text(">[bold]one\x1b[2J\n" + "GATTACA" * 2000 + "\n")
    words = [f"data.path={path}", "data.valid_fraction=0", "cluster.address=none"]
    prepared = json.loads(cli("prepare", "demo", "--json", *words)[1])
    assert prepared.keys() == {"path", "fingerprint", "splits", "skipped"}
    inspected = json.loads(cli("inspect", prepared["path"], "--rows", 2, "--json")[1])
    assert len(inspected.pop("rows")) == 2
    assert inspected == prepared
    shown = cli("inspect", prepared["path"])[1]
    assert "GATTACAGATTACA" in shown
    assert "[bold]one" in shown
    assert "\x1b" not in shown


def test_a_recipe_is_printed_whatever_its_encoding_and_the_terminals(tmp_path):
    (tmp_path / "mine.yaml").write_text("# Café\nextends: demo\n", "utf-16")
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = run_cli("recipes", tmp_path / "mine.yaml", env=environment)
    assert done.stdout == "# Caf\\xe9\nextends: demo\n"


def test_an_error_does_not_steer_the_terminal(cli):
    assert "\\x1b[2J is not allowed" in cli("pretrain", "train.steps=\x1b[2J")[2]


def test_json_is_alone_on_stdout_and_status_agrees(cli, storage, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import os\nfrom tests.workloads import Toy\nprint('imported')\n"
        "class Noisy(Toy):\n"
        "    def source(self):\n"
        "        os.write(1, b'from C')\n"
        "        return super().source()\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = run_cli(
        "pretrain", "workload=noisy:Noisy", "--json", *SMALL, cwd=tmp_path, env=environment
    )
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["status"], summary["step"]) == (0, "finished", 4)
    assert "Step 4/4" in done.stderr
    assert "\x1b" not in done.stderr
    assert json.loads(cli("status", summary["path"], "--json")[1]) == {**summary, "steps": 4}
    assert "finished at step 4 of 4" in cli("status", summary["path"])[1]


def test_a_terminal_gets_bars_and_a_closing_table(storage):
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    command = command_line("pretrain", *SMALL)
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        while True:
            try:
                shown += os.read(reader, 4096)
            except OSError:
                break
    os.close(reader)
    assert process.returncode == 0
    for expected in ("━", "tokens/s", "left", "Held-out loss", "markov_2"):
        assert expected in shown.decode()


@pytest.mark.parametrize("opened", [os.pipe, pty.openpty])
def test_a_closed_pipe_or_terminal_does_not_harm_a_run(storage, opened):
    reader, writer = opened()
    command = command_line("pretrain", "workload=tests.workloads:Toy", "run.name=run", *SMALL)
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment, cwd=ROOT) as run:
        os.close(writer)
        shown = b""
        while b"Starting workers" not in shown:
            shown += os.read(reader, 4096)
        os.close(reader)
        if opened is pty.openpty:
            run.send_signal(signal.SIGHUP)
        try:
            run.wait(120)
        finally:
            run.kill()
    assert json.loads((storage / "run/summary.json").read_text())["status"] == "finished"
    assert run.returncode == 0


@pytest.mark.parametrize(("words", "status"), [([], 0), (["--json"], 0), (["nonesuch"], 2)])
def test_a_closed_pipe_does_not_change_the_exit_status(words, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(command_line("recipes", *words), stdout=closed, stderr=closed)
    assert done.returncode == status


def test_help_and_the_bare_import_load_nothing_heavy():
    code = (
        "import sys, orchestra, orchestra.cli; orchestra.cli.build_parser()\n"
        "print(sorted({'torch', 'ray', 'numpy', 'rich', 'omegaconf'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_each_help_ends_in_an_example_that_the_command_takes():
    parser, verbs = build_parser()
    for name in workloads_with_commands():
        own = build_workload_parsers(verbs[name], name)
        verbs |= {f"{name} {verb}": one for verb, one in own.items()}
    for one in (parser, *verbs.values()):
        heading, example = one.format_help().splitlines()[-2:]
        assert (heading, example.startswith(f"  {one.prog} ")) == ("example:", True)
        words = shlex.split(example.partition(" > ")[0])[1:]
        named = 2 if " ".join(words[:2]) in verbs else 1
        verbs[" ".join(words[:named])].parse_intermixed_args(words[named:])


def test_a_run_ends_with_its_verdict_and_a_next_command_that_works(cli, storage):
    *_, said, advice = cli("pretrain", *SMALL, "run.name=my run", "eval.every=2")[1].splitlines()
    assert said.startswith("The model has not beaten a baseline. The held-out loss is ")
    assert "nats a base" in said
    assert said.partition(". ")[2] in html.unescape((storage / "my run/report.html").read_text())
    purpose, command = advice.split(": ")
    assert purpose == "Next, train for longer"
    longer = json.loads(cli(*shlex.split(command)[1:], "--json")[1])
    assert (longer["step"], longer["path"]) == (16, str(storage / "my run-longer"))

    best = min(journal(longer["path"], "metrics", split="valid"), key=lambda one: one["loss"])
    assert longer["best_checkpoint"]["step"] == best["step"]
    shown = " ".join(cli("status", longer["path"])[1].split())
    assert (
        f"Best checkpoint step {best['step']}, with a held-out loss of {best['loss']:.4f}" in shown
    )
