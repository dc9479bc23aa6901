"""pyarrow's clients for `s3://` and `gs://`. All that they need comes from the environment."""

import os
import re
from datetime import timedelta
from functools import lru_cache
from typing import Any

_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_CONNECT_S, _SILENCE_S = 5.0, 20.0
REMEDIES = {
    "s3": "Check the bucket's name, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and "
    "AWS_ENDPOINT_URL in every node's environment.",
    "gs": "Check the bucket's name, and the Google credentials in every node's environment.",
}


def client(scheme: str, bucket: str) -> Any:
    """Made in each process: a pickled one would lose its settings and carry its keys."""
    relevant = (item for item in os.environ.items() if item[0].startswith(("AWS_", "STORAGE_")))
    return _client(scheme, bucket, tuple(relevant))


def without_secrets(text: str) -> str:
    """A server may quote what it was sent."""
    for name in _SECRETS:
        if secret := os.environ.get(name):
            text = text.replace(secret, f"${name}")
    return re.sub(r"(?i)(bearer |://[^/\s:]+:)[^\s@/]+(?=@)|(bearer )\S+", r"\1\2***", text)


@lru_cache(maxsize=32)
def _client(scheme: str, bucket: str, variables: tuple[tuple[str, str], ...]) -> Any:
    from pyarrow import fs

    given = dict(variables)
    if scheme == "gs":
        options = {}
        if emulator := given.get("STORAGE_EMULATOR_HOST"):
            options = {"anonymous": True, **_endpoint(emulator, "http")}
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_CONNECT_S), **options)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=_CONNECT_S,
        request_timeout=_SILENCE_S,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        **(_endpoint(endpoint, "https") if endpoint else {}),
    )


def _endpoint(url: str, default_scheme: str) -> dict[str, Any]:
    scheme, _, host = url.rpartition("://")
    return {"scheme": scheme.lower() or default_scheme, "endpoint_override": host.rstrip("/")}
