"""What is asked of a bucket's server, and what happens when it answers badly."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import orchestra
from orchestra.nodes.mounts import Token
from orchestra.nodes.needs import sample_input
from orchestra.storage import Location
from tests.storage.proxy import PAGE, refusal

only_s3 = pytest.mark.parametrize("proxy", ["s3"], indirect=True)
only_gs = pytest.mark.parametrize("proxy", ["gs"], indirect=True)


def is_download(request):
    listing = "prefix" in request.query
    about = request.target.startswith("/storage/")
    return request.method == "GET" and not listing and not about


def test_no_client_is_imported_until_a_bucket_is_used():
    code = (
        "import sys, orchestra.storage.documents, orchestra.storage.stream\n"
        "assert not {'boto3', 'google.cloud.storage'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@only_gs
def test_input_is_sampled_from_one_page_of_its_listing(proxy):
    names = ["a/.hidden", "a/b/0.txt", *(f"a/b/c/{n:03}.fa" for n in range(PAGE + 10))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: (proxy.root / name).write_bytes(b"ACGT"), names))
    for path, sampled in [("a", names[1]), ("a/**/*.fa", names[2]), (names[5], names[5])]:
        proxy.requests.clear()
        assert sample_input(f"{proxy.root}/{path}") == {f"{proxy.root}/{sampled}": 4}
        assert not any("pageToken" in request.query for request in proxy.requests)
    assert len((proxy.root / "a/b/c").children()) == len(proxy.root.objects()) - 2 == PAGE + 10


def test_a_download_that_fails_or_is_cut_short_is_tried_again(proxy):
    (file := proxy.root / "x").write_bytes(b"0123456789")
    for read, expected in [
        (file.read_bytes, b"0123456789"),
        (lambda: file.read_range(2, 3), b"234"),
    ]:
        failures = iter([refusal(503), refusal(429), (200, {"Content-Length": 10}, b"01")])
        proxy.interfere = lambda request, left=failures: is_download(request) and next(left, None)
        assert read() == expected
        assert next(failures, None) is None


def test_an_object_that_is_replaced_before_each_request_is_still_read(proxy):
    (file := proxy.root / "x").write_bytes(b"old")
    (write,) = [request for request in proxy.requests if b"old" in request.body]
    proxy.interfere = lambda request: proxy.forward(write) and None
    assert file.read_bytes() == b"old"


def test_a_range_or_a_tag_fetches_nothing_more(proxy):
    (file := proxy.root / "x").write_bytes(b"0123456789")
    tag = file.tag()
    assert file.read_range(8, 5) == b"89"
    assert [r.headers.get("range") for r in proxy.requests if is_download(r)] == ["bytes=8-12"]
    file.write_bytes(b"9876543210")
    assert file.tag() != tag


def test_a_small_write_is_one_request(proxy):
    (proxy.root / "x").write_bytes(b"12")
    assert len([request for request in proxy.requests if request.method != "GET"]) == 1


def test_one_bad_part_is_all_that_is_sent_again(proxy):
    content = np.random.default_rng(0).bytes(20 << 20)
    failures = iter([refusal(503)])
    proxy.interfere = lambda r: r.body.endswith(content[-16:]) and next(failures, None)
    (proxy.root / "x").write_bytes(content)
    assert next(failures, None) is None
    assert sum(request.body.startswith(content[:16]) for request in proxy.requests) == 1
    assert (proxy.root / "x").read_bytes() == content


@only_s3
def test_an_upload_that_fails_leaves_no_parts(proxy):
    proxy.interfere = lambda request: request.query.get("partNumber") == "2" and refusal(403)
    with pytest.raises(orchestra.StorageError):
        (proxy.root / "x").write_bytes(bytes(12 << 20))
    assert (proxy.requests[-1].method, *proxy.requests[-1].query) == ("DELETE", "uploadId")
    assert not (proxy.root / "x").exists()


@only_s3
def test_a_bucket_in_another_region_is_followed_there(proxy, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    moved = refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "us-east-1"})
    proxy.interfere = lambda request: (
        "/us-east-1/" not in request.headers["authorization"] and moved
    )
    (proxy.root / "x").write_bytes(b"far")
    assert (proxy.root / "x").read_bytes() == b"far"
    assert ["/eu-west-1/" in r.headers["authorization"] for r in proxy.requests] == [1, 0, 0]


@only_s3
def test_credentials_come_from_a_profile_or_are_left_out(proxy, monkeypatch, tmp_path):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    (tmp_path / "keys").write_text("[lab]\n" + "\n".join(f"{n}={os.environ[n]}" for n in names))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (proxy.root / "x").write_bytes(b"private")
    proxy.interfere = lambda request: (
        "authorization" not in request.headers and (200, {}, b"public")
    )
    assert (proxy.root / "x").read_bytes() == b"private"
    monkeypatch.delenv("AWS_PROFILE")
    assert (proxy.root / "x").read_bytes() == b"public"
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    with pytest.raises(orchestra.StorageError, match="misspelt"):
        proxy.root.exists()


@pytest.fixture
def as_if_google(gcs_emulator, monkeypatch):
    """Credentials are looked for as they are for Google's own server, but the emulator answers."""
    from google.cloud import storage

    real, local = storage.Client.__init__, {"api_endpoint": gcs_emulator}
    monkeypatch.setattr(
        storage.Client, "__init__", lambda *given, **_: real(*given, client_options=local)
    )
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)


@pytest.mark.parametrize("content", [None, "not JSON", '{"type": "service_account"}'])
def test_a_bad_google_key_file_gets_a_remedy(as_if_google, monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "key.json").write_text(content)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited"))
    with pytest.raises(orchestra.StorageError, match=r"key\.json.*Google credentials"):
        Location("gs://bucket/x").read_bytes()


def test_public_google_data_needs_no_credentials(google_bucket, request, monkeypatch):
    from google.auth.exceptions import DefaultCredentialsError

    def none(*_):
        raise DefaultCredentialsError

    (google_bucket / "x").write_bytes(b"public")
    request.getfixturevalue("as_if_google")
    monkeypatch.setattr("google.auth.default", none)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    assert (google_bucket / "x").read_bytes() == b"public"


def test_storage_that_forbids_deleting_fails_its_check_at_once(proxy):
    proxy.interfere = lambda request: request.method == "DELETE" and refusal(403, "AccessDenied")
    (token := Token.new(proxy.root)).offer()
    token.reply("node")
    with pytest.raises(orchestra.StorageError, match=r"Cannot remove .*permissions"):
        token.confirm("node")
    assert [request.method for request in proxy.requests].count("DELETE") == 1


@only_s3
def test_a_folders_marker_is_no_file_and_goes_with_it(proxy):
    from pyarrow.fs import S3FileSystem

    other_client = S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"])
    other_client.create_dir(f"{proxy.root.uri.removeprefix('s3://')}/folder")
    folder = proxy.root / "folder"
    assert (folder.exists(), folder.children(), proxy.root.objects()) == (False, [], [])
    (folder / "x").write_bytes(b"")
    assert [one.uri for one in folder.objects()] == [f"{folder}/x"]
    folder.remove()
    assert proxy.root.children() == []
