"""`s3://`, through boto3, which finds the credentials and follows a bucket to its region."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO

import boto3
import botocore
import urllib3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from orchestra.storage.client import PART_BYTES, SILENCE_S, Client, Listed, http_error, nanoseconds

_CONNECT_S = 5.0
_PARTS_AT_ONCE, _TRIES_FOR_A_PART = 4, 4
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest")
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
)


class S3(Client):
    def __init__(self, bucket: str, endpoint: str | None) -> None:
        self._bucket, self._endpoint = bucket, endpoint
        self._session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        self._api = self._connect(tries=1)
        self._transfer = TransferConfig(PART_BYTES, _PARTS_AT_ONCE, PART_BYTES)
        self._transfer.max_in_memory_upload_chunks = _PARTS_AT_ONCE
        self._transfer.preferred_transfer_client = "classic"  # The other has its own limits.

    @staticmethod
    def translate(error: Exception) -> OSError | None:
        if isinstance(error, exceptions.ClientError):
            status = 408 if _code(error) in _PASSING_CODES else _status(error)
            return http_error(status, str(error))
        if isinstance(error, _NETWORK_ERRORS):
            return OSError(str(error))
        return PermissionError(str(error)) if isinstance(error, exceptions.BotoCoreError) else None

    def describe(self, key: str) -> Listed:
        found = self._api.head_object(Bucket=self._bucket, Key=key)
        return self._listed(key, found["ContentLength"], found)

    def objects(self, prefix: str) -> Iterator[Listed]:
        for page in self._pages(Prefix=prefix):
            yield from (self._listed(o["Key"], o["Size"], o) for o in page.get("Contents", ()))

    def entries(self, prefix: str) -> Iterator[str]:
        for page in self._pages(Prefix=prefix, Delimiter="/"):
            yield from (one["Key"] for one in page.get("Contents", ()))
            yield from (one["Prefix"] for one in page.get("CommonPrefixes", ()))

    def read(self, key: str, span: range | None) -> bytes:
        part = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        return bytes(self._api.get_object(Bucket=self._bucket, Key=key, **part)["Body"].read())

    def write(self, key: str, file: BinaryIO, size: int) -> None:
        if size < PART_BYTES:
            self._api.put_object(Bucket=self._bucket, Key=key, Body=file.read())
        else:
            self._retrying_api.upload_fileobj(file, self._bucket, key, Config=self._transfer)

    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        request = {"Bucket": self._bucket, "Key": key, "Body": data}
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            return str(self._api.put_object(**request, **condition)["ETag"])
        except exceptions.ClientError as error:
            if _status(error) == 412 or _code(error) == "NoSuchKey":
                return None
            if _status(error) != 501:
                raise
        return str(self._api.put_object(**request)["ETag"])  # The server knows no conditions.

    def copy(self, key: str, target: str) -> None:
        source = {"Bucket": self._bucket, "Key": key}
        self._retrying_api.copy(source, self._bucket, target, Config=self._transfer)

    def delete(self, key: str) -> None:
        self._api.delete_object(Bucket=self._bucket, Key=key)

    @cached_property
    def _retrying_api(self) -> Any:
        return self._connect(_TRIES_FOR_A_PART)

    def _connect(self, tries: int) -> Any:
        config = Config(
            signature_version=None if self._session.get_credentials() else botocore.UNSIGNED,
            connect_timeout=_CONNECT_S,
            read_timeout=SILENCE_S,
            retries={"mode": "standard", "total_max_attempts": tries},
            # Many servers other than Amazon's refuse its newer checksums, or store them as content.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return self._session.client("s3", endpoint_url=self._endpoint, config=config)

    def _pages(self, **query: str) -> Any:
        return self._api.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, **query)

    def _listed(self, key: str, size: int, found: dict[str, Any]) -> Listed:
        modified_ns = nanoseconds(found["LastModified"])
        return Listed(f"s3://{self._bucket}/{key}", size, modified_ns, found.get("ETag", ""))


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))
