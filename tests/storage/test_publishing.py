"""Large files are published one at a time, and never copied whole."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import xxhash

from orchestra.storage import Location


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def contents(directory):
    return {child.name: child.read_bytes() for child in directory.children()}


@pytest.mark.parametrize("replacing", [False, True])
def test_each_file_is_written_and_let_go_before_the_next(root, no_collector, replacing):
    held, directory = [], root / "step"
    if replacing:
        directory.publish([("stale", b"0"), ("seal", b"old")])

    def part(size):
        held.append(weakref.ref(array := np.full((size, 2), 7, np.float32)))
        return memoryview(array)

    def files():
        for size in (0, 5, 1_100_000):
            yield f"part-{size}", part(size)
            assert held[-1]() is None
            if replacing:
                assert root.children() == [directory]
                assert contents(directory) == {"stale": b"0", "seal": b"old"}
            else:
                assert not (directory / "seal").exists()
                assert not root.is_remote or (directory / f"part-{size}").size() == 8 * size
        yield "seal", b"new"

    directory.publish(files())
    expected = {f"part-{n}": np.full(2 * n, 7, np.float32).tobytes() for n in (0, 5, 1_100_000)}
    assert contents(directory) == {**expected, "seal": b"new"}


@pytest.mark.parametrize("way", ["publish", "write_bytes"])
def test_a_large_view_is_not_copied(root, way):
    view = memoryview(np.arange(14 << 20, dtype=np.uint64))
    (root / "first").write_bytes(b"The client's imports are not counted.")
    tracemalloc.start()
    try:
        if way == "publish":
            (root / "step").publish([("large", view)])
        else:
            (root / "step/large").write_bytes(view)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20 < view.nbytes
    assert xxhash.xxh3_64_digest((root / "step/large").read_bytes()) == xxhash.xxh3_64_digest(view)
    (root / "step").remove()


def test_an_error_among_the_files_is_their_own_and_keeps_what_was_there(root):
    def files():
        yield "part", b"new"
        raise OSError("the maker's own")

    (root / "old").publish([("part", b"old"), ("seal", b"old")])
    for name in ("old", "new"):
        with pytest.raises(OSError, match="the maker's own"):
            (root / name).publish(files())
    assert [one for one in root.children() if one.is_published("seal")] == [root / "old"]
    assert contents(root / "old") == {"part": b"old", "seal": b"old"}
    root.remove_unpublished("old|new", "seal")
    assert not (root / "new").exists()


def test_a_draft_that_a_dead_writer_left_is_hidden_and_removed(root):
    (left := root / ".partial-0a/part").write_bytes(b"0")
    assert root.children() == []
    root.remove_unpublished("step", "seal")
    assert not left.exists()


def test_a_file_that_fails_is_sent_again_alone_and_still_let_go(proxy, no_collector):
    failures = iter([(503, {}, b"")] * 2)
    proxy.interfere = lambda request: b"second" in request.body and next(failures, None)

    def files():
        yield "one", b"first"
        arrays = [np.frombuffer(b"second", np.uint8)]
        held = weakref.ref(arrays[0])
        yield "seal", memoryview(arrays.pop())
        assert held() is None

    Location(f"{proxy.root}/step").publish(files())
    sent = b"".join(request.body for request in proxy.requests)
    assert (sent.count(b"first"), sent.count(b"second")) == (1, 3)
    assert contents(proxy.root / "step") == {"one": b"first", "seal": b"second"}
