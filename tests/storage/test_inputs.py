import orchestra
from orchestra.storage import Location


def test_asking_again_for_a_fetched_path_costs_no_request(bucket, monkeypatch):
    (bucket / "x").write_bytes(b"one\r\ntwo")
    (file,) = orchestra.find_files(str(bucket))
    assert list(file.lines()) == ["one", "two"]
    path, requests, tag = file.local(), [], Location.tag
    monkeypatch.setattr(Location, "tag", lambda self: requests.append(self) or tag(self))
    assert [file.local() for _ in range(3)] == [path] * 3
    assert not requests
