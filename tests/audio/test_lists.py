import json
import zipfile

import numpy as np
import pytest

from orchestra import InputError
from tests.audio.sounds import distinct, encoded, save, speech

NAMES = ["wav/a b.wav", "wav/café.flac"]
LISTS = {
    "s3prl.csv": ",file_path,length,label\n0,wav/a b.wav,1,\n1,wav/café.flac,999999,\n",
    "wav.scp": "one wav/a b.wav\ntwo\twav/café.flac\n",
    "fairseq.tsv": ".\nwav/a b.wav\t1\nwav/café.flac\t999999\n",
    "titled.tsv": "Made on\tMonday\n.\nwav/a b.wav\t\nwav/café.flac\n",
    "nemo.json": '{"audio_filepath": "wav/a b.wav", "duration": 0.5}\n'
    '{"audio_filename": "wav/café.flac"}\n',
    "plain.txt": "wav/a b.wav\nwav/café.flac\n",
    "voices.tsv": 'client_id\tpath\tsentence\nx\twav/a b.wav\t"Open\ny\twav/café.flac\tshut\n',
    "excel.csv": 'Field notes;;\n;;\nFile Name;note\n"wav\\a b.wav";"x\ny"\n wav/café.flac ;\n;\n',
}
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: ("\n" + text + "\n \n").replace("\n", "\r\n").encode("utf-8-sig"),
    "mac": lambda text: text.strip().replace("\n", "\r").replace("é", "e\u0301").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
}


@pytest.fixture
def corpus(tmp_path):
    for index, name in enumerate(NAMES):
        save(tmp_path / "corpus" / name, speech(0.5, skip=index))
    return tmp_path / "corpus"


def write(path, text):
    return save(path, text.encode())


@pytest.mark.parametrize("name", LISTS)
def test_a_list_gives_the_same_features_as_its_folder_however_it_was_saved(prepare, corpus, name):
    expected = prepare(corpus, valid_fraction=0).features()
    fingerprints = set()
    for encode in SAVED_AS.values():
        blocks = prepare(save(corpus / name, encode(LISTS[name])), valid_fraction=0)
        np.testing.assert_array_equal(blocks.features(), expected)
        assert [row["file"] for row in blocks.rows()] == NAMES
        fingerprints.add(blocks.fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("name", LISTS)
def test_paths_start_at_the_root_when_one_is_named(prepare, corpus, tmp_path, name):
    elsewhere = write(tmp_path / "lists" / name, LISTS[name])
    with pytest.raises(InputError, match=r"line \d.*Set data\.root"):
        prepare(elsewhere)
    assert len(prepare(elsewhere, root=corpus).names()) == 2


def test_paths_may_be_absolute_or_start_at_home_or_here(prepare, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(corpus)
    monkeypatch.setenv("HOME", str(corpus))
    for prefix in ("", "~/", f"{corpus}/"):
        file = write(tmp_path / "lists/a.txt", "".join(f"{prefix}{name}\n" for name in NAMES))
        assert prepare(file).names() == set(NAMES)
    fairseq = write(tmp_path / "lists/a.tsv", f"{corpus}/wav\na b.wav\t5\n")
    assert prepare(fairseq).names() == {"a b.wav"}


def test_a_list_in_another_code_page_is_refused(prepare, corpus):
    with pytest.raises(InputError, match=r"list\.txt, line 1 .* Save the file as UTF-8"):
        prepare(save(corpus / "list.txt", "wav/水、.wav\n".encode("shift-jis")))


def test_a_third_column_does_not_become_part_of_a_speaker(prepare, corpus):
    write(corpus / "utt2spk", "one ann\ntwo ann 3.5\n")
    with pytest.raises(InputError, match="utt2spk, line 2: write only an utterance"):
        prepare(write(corpus / "wav.scp", LISTS["wav.scp"]))


def test_a_glob_of_lists_and_a_kaldi_directory(prepare, corpus, tmp_path):
    for index, name in enumerate(NAMES):
        write(tmp_path / f"lists/{index}.csv", f"file_path\n{name}\n")
    assert prepare(tmp_path / "lists/*.csv", root=corpus).names() == set(NAMES)
    with pytest.raises(InputError, match="name it outright"):
        prepare(tmp_path / "lists")
    write(tmp_path / "lists/wav.scp", LISTS["wav.scp"])
    assert prepare(tmp_path / "lists", root=corpus).names() == {"one", "two"}


def test_missing_and_repeated_entries_are_counted(prepare, corpus):
    file = write(corpus / "a.txt", "\n".join([*NAMES, "gone.wav", NAMES[0]]))
    assert prepare(file, max_skipped_fraction=0.5).dataset.skipped_names == {
        "missing recordings": ["gone.wav"],
        "repeated entries": [NAMES[0]],
    }


def test_a_command_in_a_wav_scp_is_refused_and_never_run(prepare, corpus):
    file = write(corpus / "wav.scp", f"one {NAMES[0]}\ntwo touch {corpus}/ran | \r\n")
    with pytest.raises(InputError, match=r"wav\.scp, line 2: this entry is a shell command"):
        prepare(file)
    assert not (corpus / "ran").exists()


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "mp3"])
def test_segments_equal_the_same_sound_cut_by_hand(prepare, tmp_path, kind):
    whole = prepare(save(tmp_path / f"talk.{kind}", speech(3)), normalize="none").features()
    write(tmp_path / "wav.scp", f"talk talk.{kind}\nidle talk.{kind}x\n")
    spans = {"late": "2 -1", "early": "0.5 1.5 0", "over": "1 3.4", "far": "1 3.6", "out": "4 5"}
    write(tmp_path / "segments", "".join(f"{name} talk {span}\n" for name, span in spans.items()))
    blocks = prepare(tmp_path / "wav.scp", normalize="none", max_skipped_fraction=0.5)
    for name, frames in {"late": whole[200:], "early": whole[50:148], "over": whole[100:]}.items():
        np.testing.assert_allclose(blocks.features(name), frames, atol=1e-3)
    early = next(row for row in blocks.rows() if row["name"] == "early")
    assert (early["start"], early["end"]) == pytest.approx((0.5, 1.495))
    assert blocks.dataset.skipped_names == {
        "segments outside their recording": ["far", "out"],
        "recordings with no segment": ["idle"],
    }


def test_nemo_offsets_cut_segments(prepare, tmp_path):
    whole = prepare(save(tmp_path / "a.flac", speech(3)), normalize="none").features()
    spans = [{"duration": 1}, {"offset": 2, "duration": 60}]
    lines = [json.dumps({"audio_filepath": "a.flac", **span}) for span in spans]
    blocks = prepare(write(tmp_path / "a.jsonl", "\n".join(lines)), normalize="none")
    np.testing.assert_allclose(blocks.features(), [*whole[:98], *whole[200:]], atol=1e-3)


def test_fairseq_reads_byte_ranges_of_a_zip(prepare, corpus):
    contents = [encoded(speech(0.5, skip=index), "FLAC") for index in range(2)]
    with zipfile.ZipFile(corpus / "all.zip", "w") as archive:
        for index, content in enumerate(contents):
            archive.writestr(f"{index}.flac", content)
    stored = (corpus / "all.zip").read_bytes()
    lines = [f"all.zip:{stored.index(content)}:{len(content)}\t1\n" for content in contents]
    blocks = prepare(write(corpus / "a.tsv", "".join([f"{corpus}\n", *lines])), valid_fraction=0)
    np.testing.assert_array_equal(blocks.features(), prepare(corpus, valid_fraction=0).features())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "", "lists no recording"),
        ("wav.scp", "one\n", "line 1: write an id"),
        ("wav.scp", "one a.wav\none b.wav\n", "line 2: the id 'one' is used twice"),
        ("wav.scp", "one feats.ark:123\n", "line 1: .* place in an archive"),
        ("segments", "u three 0 1\n", "line 1: .* no recording 'three'"),
        ("segments", "", "lists no segment"),
        ("segments", "u one 0\n", "line 1: write an utterance"),
        ("segments", "u one 0,5 1\n", "line 1: the start is '0,5'"),
        ("segments", "u one 0 nan\n", "line 1: the end is 'nan'"),
        ("a.csv", "name,size\na,1\n", "no column of paths"),
        ("a.csv", ",file_path\n0,a.npy\n", "line 2: .* file of features"),
        ("a.csv", "file,size\n,1\n", "line 2 has nothing under 'file'"),
        ("a.csv", "file\na\0.wav\n", "line 2 is not text"),
        ("a.json", '[\n{"audio_filepath": "a.wav"},\n', "line 1 is not a JSON object"),
        ("a.jsonl", '{"text": "hello"}', "line 1 names no recording"),
        ("a.jsonl", '{"audio_filepath": "a.wav", "offset": -1}', "line 1: the offset is -1"),
    ],
)
def test_a_faulty_list_is_refused_with_its_place(prepare, corpus, name, text, message):
    scp = write(corpus / "wav.scp", LISTS["wav.scp"])
    file = write(corpus / name, text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        prepare(scp if name == "segments" else file)


def nemo(path, *entries):
    return write(path, "\n".join(json.dumps(entry, default=str) for entry in entries))


def test_held_out_sound_is_not_trained_on_by_any_path_or_span(prepare, corpus, tmp_path):
    (tmp_path / "link.wav").symlink_to(corpus / NAMES[0])
    assert prepare(corpus, valid_path=tmp_path / "link.wav").names("train") == {NAMES[1]}

    def spans(name, file, *pairs):
        entries = ({"audio_filepath": file, "offset": at, "duration": n} for at, n in pairs)
        return nemo(tmp_path / name, *entries)

    valid = spans("dev.jsonl", "link.wav", (0.3, 0.1))
    blocks = prepare(corpus, valid_path=valid)
    assert blocks.names("train") == {NAMES[1]}
    assert blocks.dataset.skipped_names == {
        "training recordings that overlap a held-out one": [NAMES[0]]
    }
    train = spans("train.jsonl", corpus / NAMES[0], (0.1, 0.2), (0.35, 0.1), (0.4, 0.1))
    starts = [row["start"] for row in prepare(train, valid_path=valid).rows("train")]
    assert starts == pytest.approx([0.1, 0.4])
    with pytest.raises(InputError, match="none to train on"):
        prepare(corpus / NAMES[0], valid_path=valid)


def test_speakers_of_absolute_paths_are_never_their_chapters(prepare, tmp_path):
    files = [
        save(tmp_path / f"libri/{who}/{n}/{who}.wav", distinct()) for who in "ab" for n in range(3)
    ]
    settings = {"split_by": "speaker", "speaker_pattern": "^([^/]+)/", "valid_fraction": 0.5}
    bare = nemo(tmp_path / "lists/bare.jsonl", *({"audio_filepath": file} for file in files))
    named = nemo(
        tmp_path / "lists/named.jsonl", *({"audio_filepath": f, "speaker": f.stem} for f in files)
    )
    with pytest.raises(InputError, match=r"Set data\.root"):
        prepare(bare, **settings)
    for blocks in prepare(named, **settings), prepare(bare, root=tmp_path / "libri", **settings):
        assert sorted(name[-5] for name in blocks.names("valid")) in (["a"] * 3, ["b"] * 3)


def test_a_kaldi_folder_read_as_audio_gets_a_warning(prepare, corpus, caplog):
    scp = write(corpus / "wav.scp", LISTS["wav.scp"])
    assert prepare(corpus).names() == set(NAMES)
    assert f"are ignored. To use those, set data.path={scp}" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "path,start,end\na.wav,0.5,1.5\n"),
        ("a.csv", "ID,duration,wav,start,stop,spk_id\nu,3.0,$data_root/a.wav,8000,24000,s\n"),
        ("a.tsv", "id\taudio\tn_frames\nu\ta.wav:8000:16000\t16000\n"),
        ("a.json", '{"u": {"wav": {"file": "a.wav", "start": 8000, "stop": 24000}}}'),
    ],
)
def test_a_tables_segments_are_cut(prepare, tmp_path, name, text):
    whole = prepare(save(tmp_path / "a.wav", speech(3)), normalize="none").features()
    blocks = prepare(write(tmp_path / name, text), normalize="none")
    np.testing.assert_allclose(blocks.features(), whole[50:148], atol=1e-3)


@pytest.mark.parametrize(("duration", "seconds"), [("1.0", 1), ("2.3", 2.34), ("2", 2.34)])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "path,duration\na.wav,%s\n"), ("a.json", '{"path": "a.wav", "duration": %s}')],
)
def test_a_duration_cuts_unless_it_is_the_files_own(
    prepare, tmp_path, duration, seconds, name, text
):
    save(tmp_path / "a.wav", speech(2.34))
    blocks = prepare(write(tmp_path / name, text % duration))
    assert blocks.dataset.totals["seconds_decoded"] == pytest.approx(seconds)


def test_times_in_another_unit_are_not_taken_for_seconds(prepare, tmp_path):
    save(tmp_path / "a.wav", speech(3))
    with pytest.raises(InputError, match="segments outside their recording"):
        prepare(write(tmp_path / "a.csv", "path,start,end\na.wav,0,1500\n"))
