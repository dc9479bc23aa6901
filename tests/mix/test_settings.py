"""`mix` in recipes and on command lines."""

import pytest

import orchestra
from orchestra.config.merge import command_line_layer, to_yaml
from orchestra.runs.settings import configure


def typed(*words, recipe="demo"):
    return configure(recipe, command_line_layer(words)).config


def test_a_recipe_and_a_command_line_give_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("GENOMES", "/data")
    (recipe := tmp_path / "mix.yaml").write_text(
        "extends: demo\nmix:\n"
        "  human: {path: '${oc.env:GENOMES}/hg38.fa', weight: 3, valid_contigs: chr8}\n"
        "  562: {path: [/a.fa, /b.fa], weight: {0: 1, 2e4: 4}}\n"
        "  phage: /lambda.fa\n"
    )
    config = configure(recipe).config
    assert config.data.path is None
    assert config.mix == {
        "human": {"path": "/data/hg38.fa", "weight": 3, "valid_contigs": "chr8"},
        "562": {"path": ["/a.fa", "/b.fa"], "weight": {0: 1, 20000: 4}},
        "phage": {"path": "/lambda.fa", "weight": None},
    }
    words = ["mix.phage=/lambda.fa", "mix.562.path=[/a.fa,/b.fa]", "mix.562.weight=1"]
    words += ["mix.562.weight.20000=4", "mix.human={path: /data/hg38.fa, weight: 3}"]
    assert typed(*words, "mix.human.valid_contigs=chr8").mix == config.mix
    (tmp_path / "again.yaml").write_text(to_yaml(config))
    assert configure(tmp_path / "again.yaml").config == config
    assert list(typed("mix.phage=null", recipe=recipe).mix) == ["human", "562"]
    assert typed("data.path=/a.fa", recipe=recipe).mix is None
    assert typed("mix.human.weight=4", recipe=recipe).run.name != config.run.name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mix.a.weight=-1", r"mix\.a\.weight=-1 is not allowed"),
        ("mix.a.weight=heavy", "must be a number"),
        ("mix.a.weight=true", "must be a number"),
        ("mix.a.weight=1e999", "must be a number"),
        ("mix.a.weight={later:2}", "in place of a step"),
        ("mix.a.weight={1,500}", "gives step 1 no weight"),
        ("mix.a.weight=0", "Every weight in mix is 0\\."),
        ("mix.a.weight.5=0", "Every weight in mix is 0 from step 5"),
        ("mix.b.weight=2", r"mix\.b has no path"),
        ("mix.a.wieght=2", r"The nearest is 'mix\.a\.weight'"),
        ("mix.a.length=9", r"all sources share it\. Set data\.length"),
        ("mix.a.valid_fraction=2", r"mix\.a\.valid_fraction=2\.0 is not allowed"),
        ("mix.a.valid_fraction=half", "must be a number"),
        ("mix.a.valid_contigs=x mix.a.test_contigs=x", r"mix\.a: 'x' is in both"),
        ("data.path=b.fa", r"data\.path or mix, not both"),
        ("data.valid_path=b.fa", r"Set mix\.NAME\.valid_path"),
        ("mix=[a.fa,b.fa]", "must name each source's path"),
    ],
)
def test_bad_settings_are_refused(words, message):
    with pytest.raises(orchestra.ConfigError, match=message):
        typed("mix.a.path=a.fa", *words.split())


@pytest.mark.parametrize("content", [None, "", ">empty\n"])
def test_an_empty_source_is_refused_before_anything_starts(tmp_path, genomes, content):
    if content is not None:
        (tmp_path / "empty.fa").write_text(content)
    mix = {"a": genomes["a"], "none": str(tmp_path / "empty.fa")}
    with pytest.raises(orchestra.InputError, match=r"mix\.none.*empty\.fa|empty\.fa.*mix\.none"):
        orchestra.pretrain("demo", {"mix": mix, "run.storage": str(tmp_path / "runs")})
    assert not (tmp_path / "runs").exists()
