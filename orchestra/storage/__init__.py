"""Every read and write of shared storage, on a disk or in a bucket: whole, durable and retried."""

from orchestra.storage.documents import require_format
from orchestra.storage.location import Location, json_bytes
from orchestra.storage.store import Bytes

__all__ = ["Bytes", "Location", "json_bytes", "require_format"]
