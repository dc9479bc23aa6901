"""A bucket does what a directory does."""

import os
import signal
import socket
from contextlib import suppress

import numpy as np
import pytest

import orchestra
from orchestra.storage import Location, buckets
from orchestra.storage.clients import without_secrets
from orchestra.storage.stream import PAGE_BYTES
from tests.s3 import KEYS
from tests.storage.proxy import refusal, serving

NAMES = [
    "a.fa",
    "B.FA",
    "c.txt",
    ".h.fa",
    "d/e.fa",
    "d/f/g h+ü.fa",
    "d/.i/j.fa",
    "k[1]/l.fa",
    "d.fa",
]


def test_files_are_written_listed_and_removed(root):
    file = root / "deep" / "notes.gz"
    assert not file.exists()
    assert (root / "deep").children() == []
    with pytest.raises(FileNotFoundError):
        file.read_bytes()
    file.write_bytes(b"first")
    file.write_bytes(b"not compressed")
    assert (file.read_bytes(), file.size(), file.parent.children()) == (
        b"not compressed",
        14,
        [file],
    )
    file.remove()
    file.remove()
    assert not file.exists()


def test_a_directory_is_published_moved_and_removed_whole(root):
    (root / "one").publish([("stale", b"0"), ("seal", b"0")])
    (root / "one").publish([("part", b"1"), ("seal", b"2")])
    assert root.children() == [root / "one"]
    (root / "one").move_to(root / "two", "seal")
    (root / "three").publish([("seal", b"3")])
    (root / "three").move_to(root / "two", "seal")
    assert [child.read_bytes() for child in (root / "two").children()] == [b"1", b"2"]
    (root / "two").remove("seal")
    assert not any((root / name).exists() for name in ("one", "two", "three"))


def test_a_staged_file_arrives_only_on_success(root):
    def write(content, error=None):
        with (root / "out").staged() as path:
            path.write_bytes(content)
            if error:
                raise error

    write(b"whole")
    with pytest.raises(KeyError):
        write(b"half", KeyError())
    assert [child.read_bytes() for child in root.children()] == [b"whole"]


def test_paths_and_globs_find_the_same_files_as_on_a_disk(bucket, tmp_path):
    disk = Location.of(tmp_path / "input")
    for name in NAMES:
        for place in (disk, bucket):
            (place / name).write_bytes(name.encode())
    paths = ["", "d", "d/", "c.txt", "*.fa", "**/*.fa", "d/*", "?.fa", "k[1]", "*/e.fa", ".h*"]
    for path in paths:
        ours, theirs = (
            orchestra.find_files(f"{place}/{path}", [".fa"]) for place in (bucket, disk)
        )
        assert [(f.name, f.size) for f in ours] == [(f.name, f.size) for f in theirs], path
    for path, problem in [
        ("x.fa", "does not exist"),
        ("*.x", "matches nothing"),
        ("*.txt", "no file"),
    ]:
        with pytest.raises(orchestra.InputError, match=problem):
            orchestra.find_files(f"{bucket}/{path}", [".fa"])


def test_an_object_reads_as_a_file_and_a_changed_one_is_fetched_again(bucket):
    random = np.random.default_rng(0)
    for content in (random.bytes(3 * PAGE_BYTES + 5), random.bytes(3 * PAGE_BYTES + 5)):
        (bucket / "x").write_bytes(content)
        (file,) = orchestra.find_files(str(bucket))
        with file.open() as stream, open(file.local(), "rb") as copy:
            assert stream.read() == content == copy.read()
            for start, size in random.integers(0, len(content), (20, 2)):
                stream.seek(start)
                assert stream.read(size) == content[start : start + size]


def test_an_object_that_changes_after_it_was_listed_is_not_kept(bucket):
    (bucket / "x").write_bytes(b"short")
    (stale,) = orchestra.find_files(str(bucket))
    (bucket / "x").write_bytes(b"rather longer")
    with pytest.raises(orchestra.InputError, match="changed while"):
        stale.local()
    with open(orchestra.find_files(str(bucket))[0].local(), "rb") as copy:
        assert copy.read() == b"rather longer"


def test_an_interrupt_never_empties_the_object_that_is_being_replaced(bucket):
    (file := bucket / "record").write_bytes(b"old")
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay_s in np.linspace(0.0005, 0.01, 100):
            # One that lands inside a lock of `threading` comes out as a RuntimeError.
            with suppress(KeyboardInterrupt, RuntimeError):
                signal.setitimer(signal.ITIMER_REAL, delay_s)
                for _ in range(200):  # Python drops an interrupt that lands in a finaliser.
                    file.write_bytes(b"new")
            assert file.read_bytes() in (b"old", b"new")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_wrong_key_is_refused_at_once_and_not_shown(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited"))
    with pytest.raises(
        orchestra.StorageError, match=r"Cannot write s3://.*AWS_ACCESS_KEY_ID"
    ) as told:
        (bucket / "x").write_bytes(b"x")
    assert "wrong-secret" not in str(told.value)
    with pytest.raises(orchestra.StorageError, match="Cannot list s3://"):
        orchestra.find_files(str(bucket))


def test_a_dead_server_is_an_error_and_never_an_absent_file(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "RETRY_DELAYS_S", (0.01, 0.01))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for ask in (bucket.exists, bucket.children, bucket.read_bytes):
            with pytest.raises(orchestra.StorageError, match="AWS_ENDPOINT_URL"):
                ask()


def test_what_a_server_quotes_is_masked(monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    text = without_secrets(f"{list(KEYS.values())} Bearer ya29.abc at http://me:pw9@host:1/x")
    assert not any(secret in text for secret in (*KEYS.values(), "ya29", "pw9"))
    assert "@host:1/x" in text


@pytest.mark.parametrize("key", ["run.storage", "data.path"])
@pytest.mark.parametrize("uri", ["s3://id:hunter/2@bucket/x", "s3://bucket/x?secret_key=hunter"])
def test_credentials_in_an_address_are_refused_and_not_repeated(key, uri):
    with pytest.raises(orchestra.ConfigError, match="environment") as told:
        orchestra.pretrain("demo", {key: uri})
    assert "hunter" not in str(told.value)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("ftp://host/runs", "s3://BUCKET/PATH"),
        ("s3://minio:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3:/bucket/runs", "lacks a slash"),
    ],
)
def test_a_malformed_address_is_refused(text, remedy):
    with pytest.raises(orchestra.ConfigError, match=remedy):
        orchestra.pretrain("demo", {"run.storage": text})


def test_a_malformed_endpoint_is_refused(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "htp://127.0.0.1:1")
    with pytest.raises(orchestra.ConfigError, match="AWS_ENDPOINT_URL"):
        bucket.exists()


@pytest.fixture
def refusing_server(monkeypatch):
    """An address that is wrongly taken must not lead to a real service."""
    with serving(lambda _: refusal(403)) as address:
        servers = {"AWS_ENDPOINT_URL": address, "STORAGE_EMULATOR_HOST": address}
        for name, value in (KEYS | servers).items():
            monkeypatch.setenv(name, value)
        yield


@pytest.mark.parametrize(
    "url",
    [
        "https://host/x.fa?token=hunter",
        "https://host/x.fa?dl=1&rlkey=hunter",
        "https://host/x.fa?t=hunter",
        "https://host/x.fa?hunter",
        "https://host/x.fa#hunter",
        "https://hunter@host/x.fa",
        "https:/host/x.fa?sv=1&sig=hunter",
        "git+https://host/x.fa?token=hunter",
        "s3://bucket/x.fa?token=hunter",
        "s3:/bucket/x.fa?X-Amz-Signature=hunter",
        "s3://hunter@bucket/x.fa",
        "gs://bucket/x.fa?access_token=hunter",
    ],
)
def test_a_refused_url_is_shown_without_its_secrets(url, tmp_path, refusing_server):
    for key in ("data.path", "run.storage", "run.init_from"):
        settings = {"cluster.address": "none", "run.storage": str(tmp_path), key: url}
        with pytest.raises(orchestra.OrchestraError) as told:
            orchestra.pretrain("demo", settings)
        assert "hunter" not in str(told.value)
    assert os.listdir(tmp_path) == []


def test_a_url_in_any_other_place_is_shown_without_its_token(tmp_path):
    url = "https://host/x.yaml?token=hunter"
    here = {"cluster.address": "none", "run.storage": str(tmp_path)}
    for misuse in (
        lambda: orchestra.pretrain(url, here),
        lambda: orchestra.pretrain("demo", here | {"cluster.address": url}),
        lambda: orchestra.pretrain("demo", here | {"train.steps": url}),
        lambda: orchestra.load(url),
    ):
        with pytest.raises(orchestra.OrchestraError) as told:
            misuse()
        assert "hunter" not in str(told.value)
    assert not any(b"hunter" in path.read_bytes() for path in tmp_path.rglob("*.json*"))
