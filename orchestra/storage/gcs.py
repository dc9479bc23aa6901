"""`gs://`, through Google's own client."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import google.auth
import urllib3
from google.api_core.exceptions import GoogleAPIError, PreconditionFailed
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY

from orchestra.storage.client import PART_BYTES, SILENCE_S, Client, Listed, http_error, nanoseconds

_ONCE = {"timeout": SILENCE_S, "retry": None}
_FOR_A_PART = {"timeout": SILENCE_S, "retry": DEFAULT_RETRY.with_timeout(3 * SILENCE_S)}
_CHUNK_BYTES = 2 * PART_BYTES
"""Chunks go one at a time, so they are larger."""


class GCS(Client):
    def __init__(self, bucket: str, endpoint: str | None) -> None:
        credentials = AnonymousCredentials() if endpoint else _credentials()
        client = storage.Client(None, credentials, client_options={"api_endpoint": endpoint})
        self._bucket = client.bucket(bucket)

    @staticmethod
    def translate(error: Exception) -> OSError | None:
        if isinstance(error, GoogleAPIError):
            return http_error(getattr(error, "code", None) or 0, str(error))
        if isinstance(error, GoogleAuthError):
            passing = isinstance(error, TransportError) or error.retryable
            return (OSError if passing else PermissionError)(str(error))
        broken = isinstance(error, DataCorruption | InvalidResponse | urllib3.exceptions.HTTPError)
        return OSError(str(error)) if broken else None

    def describe(self, key: str) -> Listed:
        (blob := self._bucket.blob(key)).reload(**_ONCE)
        return self._listed(blob)

    def objects(self, prefix: str) -> Iterator[Listed]:
        return map(self._listed, self._bucket.list_blobs(prefix=prefix, **_ONCE))

    def entries(self, prefix: str) -> Iterator[str]:
        for page in self._bucket.list_blobs(prefix=prefix, delimiter="/", **_ONCE).pages:
            yield from (*(blob.name for blob in page), *page.prefixes)

    def read(self, key: str, span: range | None) -> bytes:
        part = {"start": span.start, "end": span.stop - 1, "checksum": None} if span else {}
        download = self._bucket.blob(key).download_as_bytes
        return bytes(download(raw_download=True, single_shot_download=True, **part, **_ONCE))

    def write(self, key: str, file: BinaryIO, size: int) -> None:
        blob = self._bucket.blob(key, chunk_size=_CHUNK_BYTES)
        blob.upload_from_file(file, size=size, **(_FOR_A_PART if size > PART_BYTES else _ONCE))

    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        blob = self._bucket.blob(key)
        try:
            blob.upload_from_string(data, if_generation_match=int(tag or 0), **_ONCE)
        except PreconditionFailed:
            return None
        return str(blob.generation)

    def copy(self, key: str, target: str) -> None:
        source, copy, token = self._bucket.blob(key), self._bucket.blob(target), None
        while token := copy.rewrite(source, token, **_FOR_A_PART)[0]:
            pass

    def delete(self, key: str) -> None:
        self._bucket.blob(key).delete(**_ONCE)

    def _listed(self, blob: Any) -> Listed:
        uri = f"gs://{self._bucket.name}/{blob.name}"
        return Listed(uri, blob.size, nanoseconds(blob.updated), str(blob.generation))


def _credentials() -> Any:
    """Whoever has none can still read public data."""
    try:
        return google.auth.default(storage.Client.SCOPE)[0]
    except DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return AnonymousCredentials()
