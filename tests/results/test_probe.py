import gzip
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra.cli import main
from orchestra.inference.labels import LabelTable, class_of
from orchestra.inference.linear import choose_sample, make_splits
from tests.audio import sounds
from tests.expression import matrices
from tests.results import own
from tests.results.small_runs import HERE, bases, cells, embedded, fasta, vectors

NAMES = ["s1/é.wav", "s1/b c.wav", "s2/c.wav", "s2/d.wav"]
ORIGINS = {"name": NAMES, "file": NAMES, "start": ["0"] * 4}
CLEAN = "file,kind,who\ns1/é.wav,a cat,x\ns1/b c.wav,dog,x\ns2/c.wav,a cat,y\ns2/d.wav,dog,y\n"
LINES = CLEAN.splitlines()
SAVED = {
    "clean": CLEAN.encode(),
    "excel": f"sep=;\n{CLEAN}".replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CLEAN.replace("/", "\\").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").replace("é", "e\u0301").encode(),
    "capitals": CLEAN.upper().encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "title": f"Labels, second try, May\nBy the lab,,\n\n,,\n{CLEAN},,\n\n".encode(),
    "numbered": "\n".join(f"{n or ''},{line}" for n, line in enumerate(LINES)).encode(),
    "from R": "\n".join(
        f'"{line}"'.replace(",", '" "') for line in ["kind,who", *LINES[1:]]
    ).encode(),
    "others first": CLEAN.replace("who\n", "who\ns9/z.wav,bird,z\ns9/y.wav,dog,z\n").encode(),
    "bare names": CLEAN.replace(".wav", "").replace("s1/", "").replace("s2/", "").encode(),
    "full paths": CLEAN.replace("\ns", "\n/data/s").encode(),
    "packed": gzip.compress(CLEAN.encode()),
}


def read(tmp_path, content, origins=ORIGINS, label=None, group=None):
    path = tmp_path / "labels.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    origins = {"end": [""] * len(origins["name"]), **origins}
    found = LabelTable(orchestra.find_files(path)[0]).columns(origins, label, group)
    return [values and list(map(class_of, values)) for values in found]


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(tmp_path, form):
    kinds, people = ["a cat", "dog"] * 2, list("xxyy")
    if form == "capitals":
        kinds, people = ([word.upper() for word in words] for words in (kinds, people))
    assert read(tmp_path, SAVED[form]) == [kinds, None]
    assert read(tmp_path, SAVED[form], label="Who", group="kind") == [people, kinds]


def test_a_table_needs_no_header_and_may_lack_items(tmp_path):
    content = "3.0,s2/d.wav\n\uff13,s1/b c.wav\nNA,s2/c.wav\n#DIV/0!,s1/é.wav\n"
    assert read(tmp_path, content)[0] == ["", "3", "", "3"]


def test_items_of_one_name_are_told_apart_by_file(tmp_path):
    origins = {"name": ["AC-1", "AC-1", "GT-1"], "file": ["a.h5", "b.h5", "b.h5"], "start": "001"}
    content = "sample,cell,label\nb,AC.1,T\na,AC.1,B\nb,GT.1,B\n"
    assert read(tmp_path, content, origins)[0] == ["B", "T", "B"]
    assert read(tmp_path, "a.h5,sick\nb.h5,well\n", origins)[0] == ["sick", "well", "well"]
    with pytest.raises(orchestra.InputError, match="Add a column 'file'"):
        read(tmp_path, "AC-1,T\nGT-1,B\n", origins)


TILES = [(name, start, start + 100) for name in ("chr1", "chr2") for start in range(0, 600, 100)]
TILED = {
    field: [str(tile[place]) for tile in TILES]
    for place, field in enumerate(("name", "start", "end"))
} | {"file": ["g.fa"] * 12}
KINDS = list("aab" * 4)


def bed(first=0, kept=range(12)):
    return "".join(
        f"{TILES[n][0]}\t{TILES[n][1] + first}\t{TILES[n][2]}\t{KINDS[n]}\n" for n in kept
    )


@pytest.mark.parametrize("header", ["", "chrom\tstart\tend\tlabel\n", "c\tfrom\tto\tkind\n"])
@pytest.mark.parametrize("kept", [range(12), (1, 2, 3, 7, 8, 9)])
def test_an_end_is_neither_a_start_nor_a_label(tmp_path, header, kept):
    expected = [kind if n in kept else "" for n, kind in enumerate(KINDS)]
    assert read(tmp_path, header + bed(0, kept), TILED)[0] == expected
    with pytest.raises(orchestra.InputError, match="starts count from 0"):
        read(tmp_path, header + bed(1, kept), TILED)


def test_a_column_headed_stop_is_no_start(tmp_path):
    with pytest.raises(orchestra.InputError, match="Add a column 'start'"):
        read(tmp_path, "chrom,Stop,label\nchr1,100,a\nchr1,200,b\n", TILED)


def test_groups_may_be_the_column_that_names_the_items(tmp_path):
    content = "chrom\tstart\tend\tkind\n" + bed()
    assert read(tmp_path, content, TILED, group="chrom") == [KINDS, TILED["name"]]


def test_groups_may_be_the_inputs_while_labels_are_a_tables(small_run, tmp_path):
    run, table, kinds = small_run("bert"), tmp_path / "labels.csv", ["donor", "host"] * 30
    obs = {"kind": kinds, "donor": list("xyz") * 20}
    path = matrices.h5ad(tmp_path / "cells.h5ad", cells(), obs=obs)
    table.write_text("".join(f"{a},{b}\n" for a, b in zip(cells().index, kinds, strict=True)))
    found = orchestra.probe(run.path, path, table, HERE, groups="donor")
    assert found["splits"] == 3
    assert found == orchestra.probe(run.path, path, "kind", HERE, groups="donor")


def test_row_numbers_are_not_taken_for_names(tmp_path):
    origins = {"name": list("0123"), "file": [""] * 4, "start": [""] * 4}
    assert read(tmp_path, ",id,y\n0,3,a\n1,0,a\n2,1,b\n3,2,b\n", origins)[0] == list("abba")


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (CLEAN + "s2/c.wav,dog,y\n", None, "lines 4 and 6: 's2/c.wav' is both 'a cat' and 'dog'"),
        (CLEAN, "knid", "no column 'knid' of labels. Choose among kind, who"),
        ("x.wav,a\ny.wav,b\n", None, "such as 's1/é.wav'"),
        ("s2/c.wav,\ns2/d.wav,\n", None, "no labels"),
        ("", None, "is not a table"),
        (b"PK\x03\x04...", None, "save it as CSV"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, content, label, message):
    with pytest.raises(orchestra.InputError, match=message) as caught:
        read(tmp_path, content, label=label)
    assert "labels.csv" in str(caught.value)


@given(st.lists(st.sampled_from(["a", " a", "b", "c", "", "rare"]), max_size=40), st.integers(0, 9))
def test_every_item_is_used_once_or_counted(extra, seed):
    labels = ["a", "b"] * 6 + extra
    groups = [str(place // 2 % 3) for place in range(len(labels))]
    sample = choose_sample(labels, groups, [None] * len(labels), seed)
    assert len(sample.places) + sum(sample.skipped.values()) == len(labels)
    assert " a" not in sample.classes
    splits = make_splits(sample, seed)
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(len(sample.places)))
    assert all(set(sample.groups[train]).isdisjoint(sample.groups[test]) for train, test in splits)


@pytest.mark.parametrize("labels", [["a"] * 9, list("abcdefg"), [*"aabb", *"cdefgh"], [""] * 4])
def test_labels_that_are_not_classes_are_refused(labels):
    with pytest.raises(
        orchestra.InputError, match="needs two or more" if any(labels) else "No item has"
    ):
        choose_sample(labels, None, [None] * len(labels), 0)


def test_it_finds_real_labels_and_not_shuffled_ones(small_run, tmp_path, capsys):
    run, random = small_run("hyenadna"), np.random.default_rng(0)
    kinds = ["AT", "GC"] * 30
    records = [(f"s{n}", "".join(random.choice(list(kind), 50))) for n, kind in enumerate(kinds)]
    path = fasta(tmp_path / "new.fa", [("gap", "NNNN"), *records, ("unlabelled", "ACGT")])
    lines = zip(range(60), kinds, random.permutation(kinds), strict=True)
    table = tmp_path / "labels.csv"
    table.write_text("name,kind,noise\n" + "".join(f"s{n},{a},{b}\n" for n, a, b in lines))
    words = ["probe", run.path, str(path), "--labels", str(table), "cluster.address=none"]
    assert main([*words, "--json"]) == 0
    real = json.loads(capsys.readouterr().out)
    assert (real["classes"], real["splits"]) == ({"AT": 30, "GC": 30}, 5)
    assert sorted(real["skipped"].values()) == [1, 1]
    noise = orchestra.probe(run.path, path, table, HERE, column="noise")
    for kind in ("pretrained", "untrained", "simple_features"):
        assert real[kind]["accuracy"] == 1
        assert noise[kind]["accuracy"] < 0.75
    assert main(words) == 0
    assert capsys.readouterr().out.count("100.0% ± 0.0%") == 3


def test_the_figure_is_that_of_scikit_learn_on_the_embeddings(small_run, tmp_path):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    run = small_run("bert")
    found = orchestra.probe(run.path, run.input, "kind", HERE)
    direct = cross_val_score(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        vectors(embedded(run, run.input, tmp_path / "out.parquet")),
        ["a", "b", "c"] * 20,
        cv=StratifiedKFold(5, shuffle=True, random_state=0),
    )
    assert found["pretrained"]["by_split"] == pytest.approx(list(direct))
    assert found["untrained"]["by_split"] != found["pretrained"]["by_split"]
    with pytest.raises(orchestra.InputError, match=r"no column 'knid'.*kind.*table of labels"):
        orchestra.probe(run.path, run.input, "knid", HERE)
    with pytest.raises(orchestra.InputError, match=r"labels\.csv does not exist"):
        orchestra.probe(run.path, run.input, "labels.csv", HERE)


@pytest.mark.parametrize(
    ("name", "labels", "one_class", "width"),
    [("performer", "kind", "a", 40), ("pepper", "genotype", "het_alt", 21 * 26)],
)
def test_an_input_may_hold_its_own_labels(small_run, name, labels, one_class, width):
    run = small_run(name)
    found = orchestra.probe(run.path, run.input, labels, HERE)
    assert one_class in found["classes"]
    assert found["simple_features"]["width"] == width


def test_simple_features_are_optional_for_a_workload_of_ones_own(tmp_path):
    run, table = own.trained(own.Embeds, tmp_path), tmp_path / "labels.tsv"
    table.write_text("".join(f"{n}\t{'ab'[n % 2]}\n" for n in range(40)))
    found = orchestra.probe(run, tmp_path / "x.npy", table, HERE)
    assert (found["items"], found["pretrained"]["width"], found["simple_features"]) == (40, 3, None)


def test_donors_are_held_out_whole_by_default(small_run, tmp_path):
    run, obs = small_run("bert"), {"kind": ["a", "b"] * 30, "donor_id": list("xyz") * 20}
    path = matrices.h5ad(tmp_path / "cells.h5ad", cells(), obs=obs)
    found = orchestra.probe(run.path, path, "kind", HERE)
    assert (found["groups"], found["splits"]) == ("donor_id", 3)
    assert found == orchestra.probe(run.path, path, "kind", HERE, groups="donor_id")
    for labels, groups in ("kind", "none"), ("donor_id", None):
        found = orchestra.probe(run.path, path, labels, HERE, groups=groups)
        assert (found["groups"], found["splits"]) == (None, 5)


@pytest.mark.parametrize("listed", [False, True])
def test_speakers_are_held_out_whole_by_default(small_run, tmp_path, capsys, listed):
    lines = [f"{n}.wav,{'ab'[n % 2]},{'xyz'[n % 3]}" for n in range(12)]
    for number in range(12):
        sounds.save(tmp_path / f"{number}.wav", sounds.distinct())
    (table := tmp_path / "all.csv").write_text("\n".join(["file,word,speaker", *lines]))
    (words := tmp_path / "words.csv").write_text("\n".join(line[:-2] for line in lines))
    path, labels = map(str, (table, words) if listed else (tmp_path, table))
    assert (
        main(["probe", small_run("apc").path, path, "--labels", labels, "cluster.address=none"])
        == 0
    )
    assert re.search(r"Splits +3 *\nGrouped by +speaker", capsys.readouterr().out)


def test_labels_may_name_intervals_or_give_the_bases(small_run, tmp_path):
    run, table = small_run("hyenadna"), tmp_path / "labels.csv"
    parts = [bases(40, seed) for seed in range(10)]
    path = fasta(tmp_path / "g.fa", [("c", "".join(parts))])
    (bed := tmp_path / "g.bed").write_text(
        "".join(f"c {40 * n} {40 * n + 40} p{n}\n" for n in range(10))
    )
    found = []
    for heading, names in ("name", [f"p{n}" for n in range(10)]), ("sequence", parts):
        table.write_text(
            f"{heading},label\n" + "".join(f"{v},{n % 2}\n" for n, v in enumerate(names))
        )
        found.append(orchestra.probe(run.path, path, table, HERE | {"data.intervals": bed}))
    assert found[0] == found[1]
    assert found[0]["classes"] == {"0": 5, "1": 5}
