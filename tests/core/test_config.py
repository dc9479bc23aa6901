import subprocess
import sys
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra.config.merge import command_line_layer, flat_settings, to_yaml
from orchestra.config.recipes import recipe_names
from orchestra.driver.job.settings import configure
from tests.workloads import Toy


def typed(*words):
    return configure(Toy(), command_line_layer(words)).config


def from_yaml(tmp_path, content):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return configure(path).config


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.stpes=5", "nearest is 'train.steps'"),
        ("lr=0.1", "nearest is 'optim.lr'"),
        ("model.droput=0", "nearest is 'model.dropout'"),
        ("train.steps=many", "train.steps=many .* whole number"),
        ("train.steps=2.5", "whole number"),
        ("train.batch_size=0", "at least 1"),
        ("optim.lr=nan", "finite"),
        ("optim.betas=0.9", "two numbers"),
        ("train.precision=fp8", "one of auto, fp32, bf16, fp16"),
        ("train.micro_batch_size=-1", "auto, or at least 1"),
        ("data.valid_fraction=1", "below 1"),
        ("run.name=../up", "no slash"),
        ("run.name=blocks", "other than 'blocks'"),
        ("run.time_limit=soon", "not a duration"),
        ("cluster.workers=33", "cannot share a batch of 32"),
        ("genome.fa", "key=value"),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(word, message):
    with pytest.raises(orchestra.ConfigError, match=message):
        typed(word)


def test_command_line_values_follow_their_settings_types(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = typed("run.name=007", "train.steps=1e4", "data.path=[a,1]", "data.valid_path=[ab]*.fa")
    assert (config.run.name, config.train.steps) == ("007", 10_000)
    assert config.data.path == [f"{tmp_path}/a", f"{tmp_path}/1"]
    assert config.data.valid_path == f"{tmp_path}/[ab]*.fa"


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5h", 5400), ("2:00:30", 7230)])
def test_time_limits(tmp_path, text, seconds):
    config = from_yaml(tmp_path, f"extends: demo\nrun:\n  time_limit: {text}\n")
    assert config.run.time_limit_s() == seconds


def test_steps_and_epochs_clear_each_other():
    assert typed("train.epochs=2").train.steps is None
    with pytest.raises(orchestra.ConfigError, match="not both"):
        typed("train.epochs=2", "train.steps=3")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_recipe_extends_another_however_it_was_saved(tmp_path, encoding, newline):
    text = "extends: demo\n\noptim:\n  lr: 1e-4\nlog.every: ${train.batch_size}\nmodel:\n"
    config = from_yaml(tmp_path, text.replace("\n", newline).encode(encoding))
    demo = configure("demo").config
    assert (config.optim.lr, config.log.every) == (1e-4, demo.train.batch_size)
    assert config.model == demo.model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("extends: demo\ntrain:\n\tsteps: 1\n", "mine.yaml, line 3"),
        ("extends: demo\nlog: {every: 1}\nlog: {every: 2}\n", "line 3: 'log' appears twice"),
        ("extends: demo\ntrian: {steps: 1}\n", "mine.yaml: .* nearest is 'train.steps'"),
        ("extends: mine.yaml\n", "extends itself"),
        ("extends: dmeo\n", "Did you mean 'demo'"),
        ("train: {steps: 1}\n", "names no workload"),
        ("", "holds no"),
        (b"\x1f\x8b\x08\x00\xff", "not YAML text"),
        ("a: " + "[" * 100 + "]" * 100, "nested too deeply"),
        ("a: &a [*a]", "aliases expand too far"),
        ("workload: !!python/name:os.system", "could not determine a constructor"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, content, message):
    with pytest.raises(orchestra.ConfigError, match=message):
        from_yaml(tmp_path, content)


@given(st.text(st.sampled_from("ab1e.-${}\\: #'\"é?"), min_size=1).filter(lambda t: t != "???"))
def test_text_stays_text_through_config_yaml(tmp_path_factory, text):
    config = configure(Toy(), {"objective.trace": text}).config
    assert config.objective.trace == text
    again = from_yaml(tmp_path_factory.mktemp("yaml"), to_yaml(config))
    assert flat_settings(again) == flat_settings(config)


def test_the_default_name_follows_only_what_shapes_the_result(tmp_path):
    name = typed().run.name
    assert typed("cluster.workers=2", "log.every=3", "run.storage=/elsewhere").run.name == name
    assert typed("optim.lr=0.5").run.name != name
    uploads = [tmp_path / f"working_dir_files/_ray_pkg_{n}/g.fa" for n in "12"]
    for upload in uploads:
        upload.parent.mkdir(parents=True)
        upload.touch()
    first, second = (f"data.path={upload}" for upload in uploads)
    assert typed(first).run.name == typed(second).run.name


def test_a_setting_with_no_default_is_asked_for():
    @dataclass
    class Settings:
        width: int

    class Needy(Toy):
        model_settings = Settings

    with pytest.raises(orchestra.ConfigError, match=r"model\.width has no default"):
        configure(Needy())
    assert configure(Needy(), {"model": {"width": 3}}).config.model == Settings(3)


def test_every_recipe_is_read_without_torch_or_ray():
    code = (
        "import sys; from orchestra.driver.job.settings import configure\n"
        f"for name in {recipe_names()}: configure(name)\n"
        "print(sorted({'torch', 'ray', 'pyarrow', 'scipy', 'h5py'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
