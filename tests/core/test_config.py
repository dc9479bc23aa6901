import itertools
import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, make_dataclass

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import orchestra
from orchestra.config.identity import default_name
from orchestra.config.merge import command_line_layer, flat_settings, to_yaml
from orchestra.config.recipes import recipe_names
from orchestra.config.yaml_text import dump_yaml, parse_yaml
from orchestra.runs.settings import configure
from tests.workloads import Toy

CHAIN = ["run.name", "run.time_limit", "run.init_from", "data.path", "data.valid_path"]
CHAIN += ["data.intervals", "cluster.address", "cluster.scratch_dir", "run.seed"]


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
        ("optim.betas=${train}", "must be a number"),
        ("train.precision=fp8", "one of auto, fp32, bf16, fp16"),
        ("train.micro_batch_size=-1", "auto, or at least 1"),
        ("data.valid_fraction=1", "below 1"),
        ("run.name=../up", "no slash"),
        ("run.name=blocks", "other than 'blocks'"),
        ("run.time_limit=soon", "not a duration"),
        ("cluster.workers=33", "cannot share a batch of 32"),
        ("log.trackers=${", "^log.trackers: "),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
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
        ("extends: demo\ntrain:\n\tsteps: 1\n", "mine.yaml, line 3: it has a tab"),
        ("extends:\tdemo\n", "line 1: it has a tab"),
        ("extends = demo\ntrain.steps = 1\n", "line 1: it has '='"),
        ("extends: demo\ntrain.steps=1\n\nlog.every: 1\n", "line 2: it has '='"),
        ("extends: demo\ntrain:\n  steps=1\n", "'train' is a group .* 'key: value'"),
        ("extends:\xa0demo\nlog.every: 1\n", "line 1: it has a no-break space"),
        ("extends:demo\n", "line 1: it has no space after the colon"),
        ("My recipe\n\nextends: demo\n", "line 1: .* Put # before a title"),
        ("extends: demo\ntrain.precision: BF16\n", "mine.yaml: train.precision=BF16 .* bf16"),
        ("Extends: demo\n", "lower case. Write 'extends'"),
        ("extends: DEMO\n", "Did you mean 'demo'"),
        ("extends: demo\nTRAIN: {STEPS: 1}\n", "nearest is 'train.steps'"),
        ("extends: demo\nlog: {every: 1}\nlog.every: 2\n", "log.every is set twice"),
        ("extends: demo\n---\nextends: apc\n", "line 2: but found another document"),
        ("extends: demo\n\x1a", "line 2: it has the control character"),
        ('extends: "\\UFFFFFFFF"', "line 1: a number or an escape is out of range"),
        ("extends: demo\n[a]: 1\n", "line 2: a key is a list"),
        ('extends: demo\ndata.path: "a\\0"', "must be a path"),
        ("extends: demo\ntrain.steps: !!int many\n", "line 2: a recipe takes no tags"),
        ("# Café\nextends: demo\n".encode("cp1252"), "not UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
        ("data.path: [" + "a," * 50_000 + "]", "line 1: it has over 50,000 values"),
        ("extends: demo\nrun.name: " + "${run.seed}" * 17, "run.name has too much"),
        ("extends: demo\nrun.name: ${run.seed}" + "a" * 5000, "run.name has too much"),
        (
            "extends: demo\n"
            + "".join(f"{a}: {f'${{{b}}}' * 16}\n" for a, b in itertools.pairwise(CHAIN)),
            "mine.yaml: .* has too much",
        ),
        ("extends: demo\nrun.name: ${run.name}", "run.name refers to itself"),
        ("extends: demo\nrun.name: ${run.${run.seed}}", "a recipe cannot take"),
        ("extends: demo\nrun.name: ${oc.decode:x}", "a recipe cannot take"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "line 6: its aliases expand too far",
        ),
        ("extends: demo\nlog: {every: 1}\nlog: {every: 2}\n", "line 3: 'log' appears twice"),
        ("extends: demo\ntrian: {steps: 1}\n", "mine.yaml: .* nearest is 'train.steps'"),
        ("extends: mine.yaml\n", "extends itself"),
        ("extends: dmeo\n", "Did you mean 'demo'"),
        ("train: {steps: 1}\n", "names no workload"),
        ("", "holds no"),
        (b"\x1f\x8b\x08\x00\xff", "not UTF-8 text"),
        ("a: " + "[" * 100 + "]" * 100, "nested over 32 deep"),
        ("a: &a [*a]", "aliases expand too far"),
        ("workload: !!python/name:os.system", "takes no tags"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_recipe_is_explained(tmp_path, content, message):
    with pytest.raises(orchestra.ConfigError, match=message):
        from_yaml(tmp_path, content)


@settings(max_examples=50)
@given(st.text(st.sampled_from("ab1e.-${}\\: #'\"é?\x85"), min_size=1))
@example("???")
@example("\\???")
def test_text_stays_text_through_config_yaml(tmp_path_factory, text):
    config = configure(Toy(), {"objective.trace": text}).config
    assert config.objective.trace == text
    again = from_yaml(tmp_path_factory.mktemp("yaml"), to_yaml(config))
    assert flat_settings(again) == flat_settings(config)


def test_a_name_that_looks_like_a_number_keeps_its_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "extends: demo\nrun: {name: 1.10}\ndata.path: [2024_01, 1e3]\ntrain.steps: 1_000\n"
    words = "run.name=1.10", "data.path=[2024_01,1e3]", "train.steps=1_000"
    for config in (from_yaml(tmp_path, text), typed(*words)):
        assert (config.run.name, config.train.steps) == ("1.10", 1000)
        assert config.data.path == [f"{tmp_path}/2024_01", f"{tmp_path}/1e3"]
    assert typed("cluster.address=None").cluster.address == "none"


def test_references_to_settings_and_to_the_environment_work(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    text = "extends: demo\nrun.name: s${.seed}-${optim.betas[0]}-${oc.env:UNSET,${train.steps}}\n"
    text += "data.path: ['${oc.env:DATA}/a', '${oc.env:DATA}/b']\ndata.valid_path: ${data.path}\n"
    config = from_yaml(tmp_path, text)
    assert (config.run.name, config.data.valid_path) == ("s0-0.9-1200", ["/data/a", "/data/b"])


def test_anchors_and_merges_work(tmp_path):
    text = "extends: demo\neval: &often {every: 7}\nlog:\n  <<: *often\n"
    assert from_yaml(tmp_path, text).log.every == 7


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.text("01_.e+-:x~<"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a1.<"), inner, max_size=3),
    max_leaves=6,
)


@given(PLAIN)
def test_yaml_reads_back_what_it_wrote(value):
    assert json.dumps(parse_yaml(dump_yaml({"key": value}))) == json.dumps({"key": value})


KEYS = st.sampled_from([*flat_settings(typed()), "train", "extends", "", "a.b"][1:])
SCRAPS = ("1", "-", "e400", ".", "[", "]", "{", "}", ",", ": ", "'", '"', "\\", "${", "&a ", "*a")
SCRAPS += ("!!int ", "null", "???", "\n", "\t", "\0", "~", "=", "<<", "train.steps", "s3://", " #")
VALUES = st.lists(st.sampled_from(SCRAPS), max_size=5).map("".join)


def readers(folder, key, text):
    recipe = f"workload: tests.workloads:Toy\n{key}: {text}\n"
    return lambda: typed(f"{key}={text}"), lambda: from_yaml(folder, recipe)


def test_any_setting_is_refused_in_words_or_can_be_stored(tmp_path):
    outcomes = Counter()

    @settings(max_examples=100)
    @given(KEYS, VALUES | st.sampled_from(["1", "0.5", "2e1", "null"]))
    def attempt(key, text):
        for read in readers(tmp_path, key, text):
            try:
                config = read()
            except (orchestra.ConfigError, orchestra.InputError) as error:
                refusal = str(error)
            else:
                assert flat_settings(from_yaml(tmp_path, to_yaml(config))) == flat_settings(config)
                outcomes["stored"] += 1
                continue
            assert re.search(rf"{key}|mine\.yaml|no recipe|://|not a run's", refusal)
            outcomes["refused"] += 1

    attempt()
    assert min(outcomes["stored"], outcomes["refused"]) >= 10


def test_every_setting_takes_its_own_value_back(tmp_path):
    config = flat_settings(typed("run.name=kept"))
    words = [f"{key}={json.dumps(value).strip(chr(34))}" for key, value in config.items()]
    assert flat_settings(typed(*words)) == config
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items())
    assert flat_settings(from_yaml(tmp_path, lines)) == config


def test_a_key_that_a_later_release_adds_leaves_the_default_name_alone():
    config = configure("demo").config
    name = default_name("demo", config)
    later = make_dataclass("Later", [("added", int, 5)], bases=(type(config.optim),))
    config.optim = later(**vars(config.optim))
    assert default_name("demo", config) == name
    config.optim.added = 6
    assert default_name("demo", config) != name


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
        "import sys; from orchestra.runs.settings import configure\n"
        f"for name in {recipe_names()}: configure(name)\n"
        "print(sorted({'torch', 'ray', 'numpy', 'pyarrow', 'scipy', 'h5py'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
