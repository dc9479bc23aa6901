import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra.inference.tuning import text
from orchestra.inference.tuning.task import TEXT, Task
from tests.audio import sounds
from tests.finetune.helpers import held_out, predictions, saved
from tests.modern.helpers import tones
from tests.results.small_runs import HERE
from tests.support import journal

TASK = Task(TEXT, ["<pad>", " ", "a", "b"])


def distance(one, other):
    row = list(range(len(other) + 1))
    for a in one:
        last, row[0] = row[0], row[0] + 1
        for at, b in enumerate(other, 1):
            last, row[at] = row[at], min(row[at] + 1, row[at - 1] + 1, last + (a != b))
    return row[-1]


def rates(heard, true):
    def rate(parts):
        wrong = sum(distance(parts(a), parts(b)) for a, b in zip(heard, true, strict=True))
        return wrong / sum(len(parts(one)) for one in true)

    return {"wer": rate(str.split), "cer": rate(list)}


@given(
    st.lists(st.tuples(st.text("ab é"), st.from_regex(r"[ab𝄞][ab é]*", fullmatch=True)), min_size=1)
)
def test_error_rates_are_edit_distances_over_the_true_length(pairs):
    heard, true = zip(*pairs, strict=True)
    points = text.code_points(true, max(map(len, true)))
    assert text.from_code_points(torch.tensor(points)) == list(true)
    assert TASK.figures(text.error_sums(heard, true)) == pytest.approx(rates(heard, true))


def test_the_best_path_joins_repeats_and_stops_at_the_padding():
    logits = torch.eye(4)[torch.tensor([[1, 2, 2, 0, 2, 1, 3, 3, 2]])]
    real = torch.arange(9)[None] < 8
    assert text.spelt(TASK, text.best_path(TASK, logits, real).numpy()).tolist() == ["aa b"]


def test_a_model_learns_to_transcribe_and_predict_gives_its_score(tune, tmp_path):
    texts = tones(tmp_path / "in", 60)
    table = pd.DataFrame({"file": [f"{name}.wav" for name in texts], "text": list(texts.values())})
    saved(table, tmp_path / "in/labels.csv")
    settings = {"train.steps": 150, "eval.every": 50, "optim.lr": 0.02, "train.batch_size": 4}
    run = tune(
        tmp_path / "in",
        None,
        settings | {"model.width": 16},
        "wav2vec2",
        task="text",
        from_scratch=True,
    )
    test, tested = run.summary["test"], held_out(run)
    assert test["wer"] < 0.3 < min(one["wer"] for one in test["baselines"].values())
    assert (test["outcome"], set(test["baselines"])) == ("won", {"constant", "simple_features"})
    valid = {one["step"]: one["task"]["wer"] for one in journal(run.path, "metrics", split="valid")}
    assert valid[test["step"]] == min(valid.values())

    sounds.save(tmp_path / "in/empty.wav", np.zeros(10))
    found = predictions(run, tmp_path / "in", tmp_path / "a.parquet").set_index("name")
    assert list(found.columns) == ["file", "start", "end", "reason", "prediction"]
    assert found.prediction.isna().to_dict() == {name: name == "empty.wav" for name in found.index}
    heard = found.prediction[tested.name].tolist()
    assert {key: test[key] for key in ("wer", "cer")} == pytest.approx(rates(heard, tested.label))
    again = orchestra.evaluate(run, HERE | {"data.path": tmp_path / "in"})
    everything = rates(found.prediction[table.file].tolist(), table.text)
    assert again["task"]["wer"] == pytest.approx(everything["wer"])

    # A long recording is the join of its windows.
    sounds.save(
        tmp_path / "long.wav",
        np.tile(np.resize(sounds.soundfile.read(tmp_path / "in/u0.wav")[0], 8000), 3),
    )
    sounds.save(tmp_path / "part.wav", sounds.soundfile.read(tmp_path / "long.wav")[0][:8000])
    files = [tmp_path / "long.wav", tmp_path / "part.wav"]
    cut = predictions(run, files, tmp_path / "b.parquet", {"data.item_seconds": 0.5})
    assert cut.prediction[1]
    assert (cut.prediction[0], cut.end[0]) == (" ".join([cut.prediction[1]] * 3), 1.5)


@pytest.mark.parametrize("form", ["in/1-2.trans.txt", "text", "words.txt", "a.tsv"])
def test_transcripts_are_read_as_corpora_have_them(form, tune, tmp_path):
    texts = {name: f"{words}, null {name}" for name, words in tones(tmp_path / "in", 14).items()}
    texts = {name: words[:3] + words[-9:] for name, words in texts.items()}
    gap, head = ("\t", "path\tsentence\n") if form == "a.tsv" else (" ", "")
    (tmp_path / form).write_text(head + "".join(f"{n}{gap}{words}\n" for n, words in texts.items()))
    labels = None if form.startswith("in/") else tmp_path / form
    run = tune(
        tmp_path / "in",
        labels,
        {"train.steps": 1},
        "wav2vec2",
        task="text" if form == "words.txt" else None,
    )
    tested = held_out(run)
    assert run.summary["test"]["task"] == "text"
    assert tested.label.tolist() == [" ".join(texts[name[:-4]].split()) for name in tested.name]


def test_what_ctc_cannot_take_is_left_out_and_told(tune, tmp_path):
    texts = tones(tmp_path / "in", 14)
    (tmp_path / "text").write_text(
        "".join(f"{name} {words * 20}\n" for name, words in texts.items())
    )
    with pytest.raises(orchestra.InputError, match="14: more letters than the model has positions"):
        tune(tmp_path / "in", tmp_path / "text", model="wav2vec2", task="text")
    with pytest.raises(orchestra.InputError, match=r"longer than a row: .*data\.length"):
        tune(tmp_path / "in", tmp_path / "text", model="apc", task="text")


def test_transcripts_are_found_in_a_kaldi_folder_and_beside_a_column_of_classes(tune, tmp_path):
    texts = tones(tmp_path / "in", 14)
    table = pd.DataFrame({"file": list(texts), "label": list("xy" * 7), "text": texts.values()})
    saved(table, tmp_path / "in/labels.csv")
    (kaldi := tmp_path / "kaldi").mkdir()
    (kaldi / "wav.scp").write_text("".join(f"{n} {tmp_path}/in/{n}.wav\n" for n in texts))
    (kaldi / "text").write_text("".join(f"{n} {words}\n" for n, words in texts.items()))
    for folder in tmp_path / "in", kaldi:
        tested = held_out(tune(folder, None, {"train.steps": 1}, "wav2vec2", task="text"))
        assert list(tested.label) == [texts[name.removesuffix(".wav")] for name in tested.name]
