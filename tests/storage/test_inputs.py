import orchestra
from orchestra.storage import Location
from orchestra.workloads.genome import GenomeData, GenomeSource, indexed, spans


def test_asking_again_for_a_fetched_path_costs_no_request(bucket, monkeypatch):
    (bucket / "x").write_bytes(b"one\r\ntwo")
    (file,) = orchestra.find_files(str(bucket))
    assert list(file.lines()) == ["one", "two"]
    path, requests, tag = file.local(), [], Location.tag
    monkeypatch.setattr(Location, "tag", lambda self: requests.append(self) or tag(self))
    assert [file.local() for _ in range(3)] == [path] * 3
    assert not requests


def test_a_fasta_that_is_scanned_in_spans_keeps_every_contig(root, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", 1000)
    lengths = {f"c{number}": 400 + number for number in range(9)}
    text = "".join(f">{name}\n{'A' * length}\n" for name, length in lengths.items())
    (file := root / "g.fa").write_bytes(text.encode())
    source = GenomeSource(GenomeData(path=file.uri))
    (index,) = indexed.index_files(source, orchestra.find_files(file.uri))
    assert dict(zip(index.names, index.contigs["length"].tolist(), strict=True)) == lengths
