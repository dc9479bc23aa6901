"""The client for a bucket. All that it needs comes from the environment."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from orchestra.errors import ConfigError, masked
from orchestra.storage.client import Client

_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_")
REMEDIES = {
    "s3": "Check the bucket's name and permissions, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
    "and AWS_ENDPOINT_URL in every node's environment.",
    "gs": "Check the bucket's name and permissions, and the Google credentials in every node's "
    "environment.",
}


@contextmanager
def connected(uri: str) -> Iterator[tuple[Client, str]]:
    """The bucket's client, and the key. Inside the block, its errors become `OSError`s."""
    scheme, _, path = uri.partition("://")
    bucket, _, key = path.partition("/")
    if scheme == "s3":
        from orchestra.storage.s3 import S3

        kind: type[Client] = S3
        endpoint = _endpoint("https", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    else:
        from orchestra.storage.gcs import GCS

        kind, endpoint = GCS, _endpoint("http", "STORAGE_EMULATOR_HOST")
    settings = tuple(
        (name, os.environ.get(name)) for name in os.environ if name.startswith(_SETTINGS)
    )
    try:
        yield _client(kind, bucket, endpoint, settings, os.getpid()), key
    except Exception as error:
        if (translated := kind.translate(error)) is None:
            raise
        if isinstance(translated, PermissionError):
            _client.cache_clear()  # Credentials that were missing or stale are looked for anew.
        if isinstance(translated, FileNotFoundError):
            translated = FileNotFoundError(errno.ENOENT, "No such object or bucket", uri)
        raise translated from None


def without_secrets(text: str) -> str:
    """A server may quote what it was sent."""
    for name in _SECRETS:
        if secret := os.environ.get(name):
            text = text.replace(secret, f"${name}")
    return masked(re.sub(r"(?i)(bearer )\S+", r"\1***", text))


@lru_cache(maxsize=32)
def _client(kind: type[Client], bucket: str, endpoint: str | None, *_cache_key: object) -> Client:
    """One for each process, as connections do not survive a fork."""
    try:
        return kind(bucket, endpoint)
    except ValueError as error:  # A name, an endpoint or a key file that the library cannot parse.
        raise PermissionError(str(error)) from None


def _endpoint(default_scheme: str, *variables: str) -> str | None:
    for name in variables:
        if url := os.environ.get(name, "").strip():
            url = url if "://" in url else f"{default_scheme}://{url}"
            if not re.fullmatch(r"(?i)https?://([\w.-]+|\[[0-9a-f:]+])(:\d+)?(/[^\s?#]*)?", url):
                raise ConfigError(
                    f"{name}={masked(url)} is not a server's address. Write https://HOST:PORT."
                )
            return url.rstrip("/")
    return None
