"""The one reader of tables, and what each format makes of a header."""

import csv
import json
import logging
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra import InputError, Table
from orchestra.inference.labels import LabelTable
from orchestra.inference.linear import choose_sample
from orchestra.workloads.genome.bed import listed_intervals
from tests.readers import formats
from tests.readers.formats import file_at


def as_pandas(frame, separator, index):
    return frame.to_csv(sep=separator, index=index).encode()


def as_r(frame, separator, index, corner=None):
    """`write.csv`; with no corner, `write.table`."""
    numbered = frame.set_axis([str(row + 1) for row in frame.index])
    options = {"quoting": csv.QUOTE_NONNUMERIC, "index_label": corner}
    return numbered.to_csv(sep=separator, index=index, **options).encode()


def as_excel(frame, separator, index):
    """With a title, and a used range that is wider and longer than the table."""
    blank = separator * (frame.shape[1] + index) + "\r\n"
    text = frame.to_csv(sep=separator, index=index, lineterminator=f"{separator}\r\n")
    return f"Results{blank}{blank}{text}{blank}".encode("utf-8-sig")


MANNERS = {
    "pandas": as_pandas,
    "write.csv": as_r,
    "write.table": lambda *args: as_r(*args, corner=False),
    "excel": as_excel,
}
phrases = st.text("ab1 ,;|'\"é", max_size=5).map("N{}z".format)
ways = st.tuples(st.sampled_from(list(MANNERS)), st.sampled_from("\t,;| "), st.booleans())


def read_back(read, frame, way, name="table.csv"):
    manner, *options = way
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(MANNERS[manner](frame, *options))
        return read(path)


@st.composite
def frames(draw, **columns):
    """The columns in any order. The index has gaps, as after a filter."""
    rows = draw(st.lists(st.fixed_dictionaries(columns), min_size=2, max_size=6))
    index = draw(
        st.just(range(len(rows))) | st.permutations(range(9)).map(lambda p: p[: len(rows)])
    )
    return pd.DataFrame(rows, index, draw(st.permutations(list(columns))))


@settings(max_examples=150)
@given(frames(name=phrases, size=st.integers(0, 9), note=phrases), ways)
def test_any_table_reads_back_the_same(frame, way):
    def read(path):
        table = Table(file_at(path), {name: [name] for name in ("name", "size", "note")})
        assert table.index == way[2]
        return [[cells[table.columns[name]] for name in frame] for _, cells in table]

    assert read_back(read, frame, way) == frame.astype(str).to_numpy().tolist()


@settings(max_examples=50)
@given(frames(chrom=st.integers(1, 3), start=st.integers(0, 9), end=st.integers(9, 99)), ways)
def test_intervals_read_back_the_same(frame, way):
    expected = [[str(row.chrom), row.start, row.end, ""] for row in frame.itertuples()]
    assert read_back(formats.bed, frame, way) == expected


@settings(max_examples=50)
@given(frames(path=phrases.map("{}.wav".format), speaker=phrases, start=st.integers(0, 9)), ways)
def test_recordings_read_back_the_same(frame, way):
    expected = [["", row.path, row.speaker, row.start, None] for row in frame.itertuples()]
    assert read_back(formats.recordings, frame, way) == expected


@settings(max_examples=50)
@given(frames(id=st.none(), label=phrases), ways)
def test_labels_read_back_the_same(frame, way):
    frame["id"] = range(len(frame), 0, -1)
    names = list(map(str, range(len(frame) + 1)))
    found = read_back(lambda path: formats.labels(path, names), frame, way)
    assert found == ["", *frame["label"][::-1]]


@settings(max_examples=50)
@given(frames(gene=st.none(), c1=st.integers(0, 9), c2=st.integers(0, 9)), ways)
def test_genes_and_counts_read_back_the_same(frame, way):
    frame["gene"] = genes = [f"G{number}" for number in range(len(frame))]
    counts = frame.drop(columns="gene")
    assert read_back(formats.gene_list, frame, way) == genes
    expected = [genes, list(counts), counts.T.to_numpy().tolist()]
    assert read_back(formats.matrix, frame, way) == expected


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_one_line_says_how_it_was_read(saved, caplog):
    path = saved("Peaks\n\n;End;Chr;Start\n0;9;c;2\n")
    with caplog.at_level(logging.INFO, "orchestra"):
        assert formats.bed(path) == formats.bed(path) == [["c", 2, 9, ""]]
    assert caplog.messages == [
        f"Read {path} with semicolons between columns, the header in line 3, row numbers left "
        "out, contig from column 'Chr', start from column 'Start', end from column 'End', "
        "starts counted from 0."
    ]


@pytest.mark.parametrize("text", ["créée,été,élève", "Määttä,pää", "°C µm ±", "naïve – “x” 5€"])
def test_windows_1252_is_read(saved, text):
    assert list(file_at(saved(f"a\n{text}\n".encode("cp1252"))).lines()) == ["a", text]


@pytest.mark.parametrize(
    ("word", "encoding"), [("Иван", "cp1251"), ("кошка", "koi8-r"), ("Ελλάδα", "cp1253")]
)
def test_another_code_page_is_refused(saved, word, encoding):
    path = saved(f"path,speaker\nrecordings/session1/a.wav,{word}\n".encode(encoding))
    with pytest.raises(InputError, match=r"line 2 .* Save the file as UTF-8"):
        formats.recordings(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("c\t2\t9\tp\t0\t-\t2\t9\t0\t1\t7,\t0,\n", ("c", 2, 9, "", "p", "-")),
        ("c\t2\t9\t.\t1000\t.\t5.1\t-1\t-1\t3\n", ("c", 2, 9, "", "", "")),
        (
            "@HD\tVN:1.6\n" + "@SQ\tSN:c\tLN:99\n" * 200 + "c\t3\t9\t-\tp\n",
            ("c", 2, 9, "", "p", "-"),
        ),
        ("c\t2\t9\tp\tvalid\n", ("c", 2, 9, "valid", "p", "")),
        ("#name\tstrand\tchrom\ttxStart\ttxEnd\np\t-\tc\t2\t9\n", ("c", 2, 9, "", "p", "-")),
        ("# end start chrom\n9\t2\tc\n", ("c", 2, 9, "", "", "")),
        (
            '"","seqnames","start","end","width","strand"\n"1","c",3,9,7,"*"\n',
            ("c", 2, 9, "", "", ""),
        ),
        ("GeneID\tChr\tStart\tEnd\tStrand\np\tc\t3\t9\t+\n", ("c", 2, 9, "", "p", "+")),
        ("seqnames,start,end\nc,3,9\n", ("c", 2, 9, "", "", "")),
        ("#PeakID\tchr\tstart\tend\tstrand\np\tc\t3\t9\t+\n", ("c", 2, 9, "", "p", "+")),
        (",0,1,2\n0,1,2,9\n", ("1", 2, 9, "", "", "")),
        ("V1 V2 V3\n1 1 2 9\n", ("1", 2, 9, "", "", "")),
        ("0,1,2\nc,2,9\n", ("c", 2, 9, "", "", "")),
        ("1,c,2,9\n", ("c", 2, 9, "", "", "")),
        ("chrom\tstart\tend\nc\t2\t9\ttest\n", ("c", 2, 9, "test", "", "")),
        ("chr,start,end,orientation\nc,2,9,R\n", ("c", 2, 9, "", "", "-")),
        ("chrom,start,end,gene_strand,strand\nc,2,9,+,-1.0\n", ("c", 2, 9, "", "", "-")),
        ("name,chrom,pos1,pos2\np,1,2,9\n", ("1", 2, 9, "", "p", "")),
        ("id,start,end,sequence_name\np,2,9,c\n", ("c", 2, 9, "", "p", "")),
        (
            "Gene start (bp),Gene end (bp),Chromosome/scaffold name\n3,9,c\n",
            ("c", 2, 9, "", "", ""),
        ),
    ],
    ids=range(20),
)
def test_kinds_of_intervals(saved, text, expected):
    (found,) = listed_intervals(file_at(saved(text)))
    assert (*found[:4], found.name, found.strand) == expected


def test_a_strand_in_place_of_a_name_is_obeyed(saved):
    found = listed_intervals(file_at(saved("1\t0\t9\t+\n2\t0\t9\t-\n")))
    assert [(one.contig, one.strand) for one in found] == [("1", "+"), ("2", "-")]


def test_a_beds_strands_may_be_numbers(saved):
    found = listed_intervals(file_at(saved("c\t0\t9\tp\t-1\t1\nc\t0\t9\tq\t1\t-1\n")))
    assert [one.strand for one in found] == ["+", "-"]


def test_a_table_of_variants_may_have_a_vcfs_comments(saved):
    assert formats.vcf(saved("## ours\nchrom,pos,ref,alt\nc,7,T,A\n")) == [
        ["c", 7, ".", "T", ["A"]]
    ]


@pytest.mark.parametrize("older", [",Unnamed: 0", "Unnamed: 0.1,Unnamed: 0", ",X", "X.1,X"])
def test_the_row_numbers_of_a_table_that_was_saved_twice(saved, older):
    text = f"{older},sample,kind\n0,0,2,a\n1,1,0,b\n2,2,9,a\n"
    assert formats.labels(saved(text), ("0", "1", "2")) == ["b", "", "a"]
    text = f"{older},gene,AAACCTGA-1,TTTGGTCA-1\n0,0,CD4,1,2\n1,1,LYZ,3,4\n"
    assert formats.matrix(saved(text)) == [["CD4", "LYZ"], formats.CELLS, [[1, 3], [2, 4]]]


@pytest.mark.parametrize("name", ["BMI", "Donor_Age", "Age (years)", "anti-CD3", "IgG1_control"])
def test_what_is_no_gene(saved, name):
    text = f",CD4,age-1,{name}\nAAACCTGA-1,1,2,30\nTTTGGTCA-1,3,4,40\n"
    assert formats.matrix(saved(text)) == [["CD4", "age-1"], formats.CELLS, [[1, 2], [3, 4]]]


@pytest.mark.parametrize("header", ["gene,barcode,n", "gene,variable,value"])
def test_other_headings_of_a_long_table(saved, header):
    text = f"{header}\nCD4,AAACCTGA-1,1\nLYZ,AAACCTGA-1,2\nCD4,TTTGGTCA-1,3\n"
    assert formats.matrix(saved(text)) == [["CD4", "LYZ"], formats.CELLS, [[1, 2], [3, 0]]]


def test_a_latin_code_page_is_never_guessed_silently(saved, caplog):
    file = file_at(saved("Dvořák\n".encode("cp1250")))
    list(file.lines()), list(file.lines())
    assert caplog.text.count("read as Windows-1252") == 1


LHOTSE = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
CUT = {"id": "c", "start": 1.5, "duration": 1, "channel": 0, "recording": LHOTSE}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "end,path,start\n2.5,a.wav,1.5\n", (1.5, 2.5)),
        ("a.csv", "path;offset;duration\na.wav;1,5;1\n", (1.5, 2.5)),
        ("a.csv", "file,onset,offset\na.wav,1.5,2.5\n", (1.5, 2.5)),
        ("a.tsv", "file\tStart (ms)\tEnd (ms)\na.wav\t1500\t2500\n", (1.5, 2.5)),
        ("a.csv", "path,start_time,end_time\na.wav,0:01.5,00:01:02\n", (1.5, 62)),
        ("a.csv", "path,start,end\na.wav,,\n", (0, None)),
        ("a.csv", "u1,a.wav,hello\n", (0, None)),
        ("a.txt", "a.wav|0|one two\n", (0, None)),
        ("a.csv", "path,clip_start,clip_end\na.wav,1.5,2.5\n", (1.5, 2.5)),
        ("a.csv", "path,t_start,length\na.wav,1.5,1\n", (1.5, 2.5)),
        ("a.csv", "path,start,end,start_frame\na.wav,1.5,2.5,150\n", (1.5, 2.5)),
        ("a.csv", "path,from,to\na.wav,en,de\n", (0, None)),
        ("a.jsonl", '{"path": "a.wav", "start_ms": 1500, "end_ms": 2500}', (1.5, 2.5)),
        ("a.jsonl", '{"path": "a.wav", "onset": 1.5, "offset": 2.5}', (1.5, 2.5)),
        ("a.jsonl", '{"path": "a.wav", "duration": -1}', (0, None)),
        ("a.json", '[{"audio": {"path": "a.wav"}, "duration": 2.5}]', (0, 2.5)),
        ("a.jsonl", json.dumps(LHOTSE), (0, None)),
        ("a.jsonl", json.dumps(CUT), (1.5, 2.5)),
        ("a.jsonl", '{"path": "a.wav", "start": 1.5, "end": 2.5}', (1.5, 2.5)),
        ("a.json", json.dumps({"u": {"wav": "{data_root}/a.wav"}}, indent=2), (0, None)),
    ],
)
def test_kinds_of_audio_lists(saved, name, text, expected):
    assert formats.recordings(saved(text, name)) == [["", "a.wav", None, *expected]]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (formats.bed, "1,1,100,164\n2,1,300,364\n", "contigs or row numbers.*header"),
        (formats.bed, "chrom,start,end,start\nc,1,2,3\n", "two columns called 'start'"),
        (formats.bed, "chrom,start,end,strand\nc,1,2,up\n", "line 2: 'up' is no strand"),
        (formats.bed, "c\t0\t9\ttrain\tvalid\n", "columns 4 and 5 both hold splits"),
        (formats.bed, "chrom,start,length\nc,2,7\n", "no column of ends"),
        (formats.bed, "chr,gene_start,gene_end,peak_start\nc,1,9,2\n", "both 'gene_start' and"),
        (formats.matrix, "gene,sample,tpm,count\nCD4,a,1.5,1\nCD4,b,2.5,2\n", "a long table"),
        (formats.recordings, "0.5\t1\ta.wav\n2\t3.5\tb.wav\n", "may be times.*header"),
        (formats.recordings, "path,from,to\na.wav,1,2\n", "unit of 'from'"),
        (formats.bed, ",start,end\n0,1,2\n", "no column of contigs"),
        (formats.matrix, "gene,cell,count\nCD4,c,1\nTotal,,1\n", "remove any totals"),
        (formats.gene_vectors, "CD4,n/a,x\nTP53,2,3\n", "line 1: expected a gene"),
        (formats.recordings, "a.wav\t0.5\t1.0\n", "may be times.*header"),
        (formats.recordings, "noisy\tclean\na.wav\tb.wav\n", "2 columns of recordings"),
        (formats.recordings, "path,start_frame\na.wav,3\n", "unit of 'start_frame'"),
        (formats.recordings, "path,start,end\na.wav,3,2\n", "line 2: the end, 2, is before"),
        (formats.gene_list, '{"TP53": "x"}', "is no JSON list of genes"),
    ],
)
def test_two_readings_are_refused(saved, read, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text))


@pytest.mark.parametrize("tokens", [{"CD4": 2, "<pad>": 0, "TP53": 1}, ["[CLS]", "TP53", "CD4"]])
def test_a_vocabulary_in_json(saved, tokens):
    assert formats.gene_list(saved(json.dumps(tokens, indent=1))) == ["TP53", "CD4"]


def test_a_list_of_genes_may_have_a_models_tokens_too(saved):
    assert formats.gene_list(saved("<pad>\n[MASK]\nTP53\nCD4\n")) == ["TP53", "CD4"]


@pytest.mark.parametrize(
    ("names", "written"),
    [
        (["AB1.1", "AB2.3"], ["AB1", "AB2"]),
        (["AB1", "AB2"], ["AB1.1", "AB2.3"]),
        (["AAAC-1", "GGGT-1"], ["AAAC", "GGGT"]),
        (["AAAC", "GGGT"], ["AAAC-1", "GGGT-1"]),
        (["AB1.1", "AB2.1"], [">AB1.1 Escherichia coli", "AB2.1 Bacillus subtilis"]),
        (["no/0.wav", "yes/0.wav"], ["./clips/no/0.wav", "/data/clips/yes/0.wav"]),
        (["clips/no/0.wav", "clips/yes/0.wav"], ["no/0", "yes/0"]),
    ],
)
@pytest.mark.parametrize("header", ["", "name,label\n"])
def test_names_match_where_only_one_item_can_be_meant(saved, header, names, written):
    path = saved(f"{header}{written[1]},y\n{written[0]},x\n")
    assert formats.labels(path, names) == ["x", "y"]


@pytest.mark.parametrize(
    ("names", "written"),
    [(["AAAC-1", "AAAC-2"], "AAAC"), (["AAAC-1"], "AAAC-2"), (["no/0.wav", "yes/0.wav"], "0.wav")],
)
def test_a_name_that_may_mean_another_item_matches_none(saved, names, written):
    with pytest.raises(InputError, match="No line"):
        formats.labels(saved(f"name,label\n{written},x\n"), names)


def test_segments_of_one_file_get_their_own_labels(saved):
    table = LabelTable(file_at(saved("file,start,label\na.wav,0,x\na.wav,1.50,y\n")))
    origins = {"file": ["a.wav"] * 2, "name": ["u1", "u2"], "start": ["0.0", "1.5"], "end": "12"}
    assert table.columns(origins, None, None)[0] == ["x", "y"]


@pytest.mark.parametrize(
    ("labels", "missing", "classes"),
    [
        (["AA", "Aa", "aa"], None, {"AA", "Aa", "aa"}),
        (["HA", "NA", "NP"], None, {"HA", "NA", "NP"}),
        (["HA", "NA", "NP"], ["NA"], {"HA", "NP"}),
        (["Europe", "NA", "Asia"], None, {"Europe", "Asia"}),
        (["Europe", "NA", "Asia"], [], {"Europe", "NA", "Asia"}),
    ],
)
def test_what_is_a_class(labels, missing, classes):
    assert set(choose_sample(labels * 5, None, [None] * 15, 0, missing).classes) == classes
