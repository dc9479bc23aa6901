"""Opening someone else's run, blocks or export never executes code.

Each payload only makes a marker directory, and each test first shows that it can.
"""

import json
import os
import pickle
import runpy
import shutil

import jinja2
import pyarrow as pa
import pytest
import yaml
from omegaconf import OmegaConf

import orchestra
from orchestra.blocks.format import checksum
from orchestra.config.recipes import made_in
from orchestra.inference.load import open_saved
from orchestra.inference.settings import reconfigure
from orchestra.runs.settings import configure
from tests.formats.frozen import edit_json


@pytest.fixture
def marker(tmp_path):
    yield (path := tmp_path / "marker")
    assert not path.exists(), "the payload ran"


def plant_module(directory, marker, name="planted"):
    (directory / f"{name}.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    runpy.run_path(directory / f"{name}.py")
    marker.rmdir()


def edit_config(run, **groups):
    values = yaml.safe_load((run / "config.yaml").read_text())
    for name, group in groups.items():
        values[name] = values[name] | group if isinstance(group, dict) else group
    (run / "config.yaml").write_text(yaml.safe_dump(values))
    return run / "config.yaml"


def test_a_class_that_the_files_name_is_not_imported(cli, commands, genome, marker, monkeypatch):
    plant_module(genome.run, marker)
    monkeypatch.chdir(genome.run)
    monkeypatch.syspath_prepend(genome.run)
    names = {"workload": "planted:Thing", "source": "planted:Thing"}
    for record in (genome.run / "orchestra.json", genome.export / "orchestra-export.json"):
        edit_json(record, **names, settings={"workload": "planted:Thing"})
    edit_json(genome.blocks / "manifest.json", source="planted:Thing")
    edit_config(genome.run, workload="planted:Thing")
    assert cli("inspect", genome.blocks)[0] == 0
    for path in (genome.run, genome.export):
        with pytest.raises(orchestra.ConfigError, match="never imports code"):
            orchestra.load(path)
        for name, words in commands(path).items():
            status, printed = cli(*words)
            if name in ("status", "report", "init_from"):
                assert status == 0, printed
            else:
                assert (status, "add workload=planted:Thing" in printed["error"]) == (2, True)
    (genome.run / "mine.yaml").write_text("extends: config.yaml\n")
    assert "never imports code" in cli("prepare", "mine.yaml")[1]["error"]


def test_only_a_config_that_was_written_in_place_may_import(cli, genome, marker, monkeypatch):
    plant_module(genome.run, marker, "trusted")
    monkeypatch.syspath_prepend(genome.run)
    config = edit_config(genome.run, workload="trusted:Thing")
    config.write_text(made_in(genome.run) + config.read_text())
    copy = shutil.copytree(genome.run, genome.run.with_name("copy"))
    assert "never imports code" in cli("pretrain", copy / "config.yaml")[1]["error"]
    assert not marker.exists()
    assert "no attribute 'Thing'" in cli("pretrain", config)[1]["error"]
    marker.rmdir()


@pytest.mark.parametrize("key", ["address", "scratch_dir"])
def test_a_run_does_not_choose_where_code_comes_from(genome, key):
    config = edit_config(genome.run, cluster={key: "/theirs"})
    with pytest.raises(orchestra.ConfigError, match=f"cannot choose cluster.{key}"):
        configure(config)
    assert getattr(configure(config, {"cluster": {key: "/mine"}}).config.cluster, key) == "/mine"
    edit_json(genome.run / "orchestra.json", settings={f"cluster.{key}": "/theirs"})
    saved = open_saved(genome.run)
    reconfigure(saved, [], new_input=False)
    assert getattr(saved.workload.config.cluster, key) is None


def test_stored_text_is_neither_interpolated_nor_rendered(cli, commands, genome, marker, tmp_path):
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir('{marker}') }}}}"
    jinja2.Template(template).render()
    marker.rmdir()
    OmegaConf.register_resolver("plant", lambda: str(marker.mkdir(exist_ok=True)), replace=True)
    (tmp_path / "recipe.yaml").write_text("extends: demo\ndata.test_labels: ['${plant:}']\n")
    configure(tmp_path / "recipe.yaml")
    marker.rmdir()

    texts = ["${plant:}", "\\${plant:}", "\\\\${plant:}", template]
    for record in (genome.run / "orchestra.json", genome.export / "orchestra-export.json"):
        edit_json(record, settings={"data.test_labels": texts}, skipped={template: 1})
    for path in (genome.run, genome.export):
        assert orchestra.load_workload(path).config.data.test_labels == texts
    for name in ("evaluate", "export", "status", "report"):
        assert cli(*commands(genome.run)[name])[0] == 0
    assert "cycler.__init__" in (genome.run / "report.html").read_text()
    config = edit_config(genome.run, data={"test_labels": texts[:3]})
    assert configure(config).config.data.test_labels == ["${plant:}", "${plant:}", "\\${plant:}"]


def test_a_yaml_tag_is_refused(cli, commands, genome, marker):
    payload = f"!!python/object/apply:os.mkdir ['{marker}']"
    yaml.unsafe_load(payload)
    marker.rmdir()
    (genome.run / "config.yaml").write_text(f"workload: {payload}\n")
    assert "takes no tags" in cli(*commands(genome.run)["resume"])[1]["error"]
    assert cli(*commands(genome.run)["report"])[0] == 0


@pytest.fixture
def pickled(marker):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    pickle.loads(content := pickle.dumps(Payload()))
    marker.rmdir()
    return content


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors"])
def test_a_checkpoint_is_never_unpickled(cli, commands, genome, pickled, file):
    checkpoint = genome.run / "checkpoints/step-4"
    (checkpoint / file).write_bytes(pickled)
    edit_json(checkpoint / "checkpoint.json", checksums={file: checksum(pickled)})
    words = commands(genome.run)
    attempt = words["export"] if "model" in file else [*words["resume"], "train.steps=5"]
    assert cli(*attempt)[0] != 0


def test_a_releases_python_files_and_pickles_are_left_alone(genome, marker, pickled):
    release = genome.export
    (release / "orchestra-export.json").unlink()
    plant_module(release, marker, "modeling_hyena")
    edit_json(release / "config.json", auto_map={"AutoModel": "modeling_hyena.Model"})
    (release / "pytorch_model.bin").write_bytes(pickled)
    assert orchestra.load(release).training is False
    (release / "model.safetensors").write_bytes(pickled)
    with pytest.raises(orchestra.InputError, match="damaged"):
        orchestra.load(release)
    (release / "model.safetensors").unlink()
    with pytest.raises(orchestra.InputError, match="a pickle"):
        orchestra.load(release)


def test_a_block_with_an_arrow_extension_type_is_refused(cli, genome, pickled, marker):
    class Unpickling(pa.ExtensionType):
        """As Ray Data and older pyarrow register them."""

        def __arrow_ext_serialize__(self):
            return pickled

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            pickle.loads(serialized)
            return cls(storage_type, "tests.unpickling")

    manifest = json.loads((genome.blocks / "manifest.json").read_text())
    kind = {"ARROW:extension:name": "tests.unpickling", "ARROW:extension:metadata": pickled}
    for listed in (block for split in manifest["splits"].values() for block in split["blocks"]):
        path = genome.blocks / listed["file"]
        batch = pa.ipc.open_file(path.read_bytes()).get_batch(0)
        schema = batch.schema.append(pa.field("extra", pa.int8(), metadata=kind))
        with pa.ipc.new_file(path, schema) as writer:
            writer.write(pa.record_batch([*batch.columns, [0] * len(batch)], schema=schema))
        listed.update(size=path.stat().st_size, checksum=checksum(path.read_bytes()))
    edit_json(genome.blocks / "manifest.json", **manifest)
    pa.register_extension_type(Unpickling(pa.int8(), "tests.unpickling"))
    try:
        pa.ipc.open_file(path)
        marker.rmdir()
        assert "extension type" in cli("inspect", genome.blocks)[1]["error"]
        assert ".arrow" in cli("evaluate", genome.run, "cluster.address=none")[1]["error"]
    finally:
        pa.unregister_extension_type("tests.unpickling")
