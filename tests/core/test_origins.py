"""Telling files of one name apart, and ranking origins for a split."""

from hypothesis import given
from hypothesis import strategies as st

from orchestra import InputFile, distinct_names, held_out, least_fraction

folders = st.lists(st.sampled_from("xyz"), max_size=3).map("/".join)


def test_only_files_that_share_a_name_get_longer_ones():
    uris = ["/data/a/s/g.fa", "s3://bucket/b/s/g.fa", "/data/a/s/h.fa", "/data/a/s/h.fa"]
    files = [InputFile(uri, uri.rpartition("/")[2], 0) for uri in uris]
    assert distinct_names(files) == ["a/s/g.fa", "b/s/g.fa", "h.fa", "h.fa"]


@given(st.lists(st.tuples(folders, st.sampled_from(["a", "b", "x/a", "y/x/a"]))))
def test_different_files_get_different_names(found):
    uris = {f"/{folder}/{name}".replace("//", "/"): name for folder, name in found}
    files = [InputFile(uri, name, 0) for uri, name in uris.items()]
    names = distinct_names(files)
    assert len(set(names)) == len(files)
    assert all(name.endswith(file.name) for name, file in zip(names, files, strict=True))


@given(st.text())
def test_the_least_fraction_is_the_first_that_holds_out(origin):
    assert held_out(origin, least_fraction(origin))
    assert not held_out(origin, least_fraction(origin) - 2**-52)
