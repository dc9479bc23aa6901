"""Refusing an HDF5 file that reaches into other files, or could not be read safely."""

import io
from contextlib import suppress
from typing import Any

from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError

ANY_FILE_MAY_HOLD = 16 << 20
MOST_EXPANSION = 2000
"""Bytes of arrays for each byte of the file. gzip, on nothing but zeros, reaches 1,032."""
_TEXTS_AT_ONCE = 1 << 16


def check_hdf5(file: InputFile, root: Any) -> None:
    """Call this on a newly opened `h5py.File`, before looking inside. It reads only text.

    Blocks are known by their input files' content, so they must not depend on any other file.
    """
    import h5py

    names: list[bytes] = []
    root.id.links.visit(names.append)
    texts: list[tuple[bytes, bytes | None]] = []
    room = ANY_FILE_MAY_HOLD + MOST_EXPANSION * file.size
    kinds = {name: root.id.links.get_info(name).type for name in names}
    for name, kind in kinds.items():
        if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise _elsewhere(file, name)
    for name in (b"/", *(name for name in names if kinds[name] == h5py.h5l.TYPE_HARD)):
        node = h5py.h5o.open(root.id, name)
        types = _types(node)
        if any(map(_would_crash, types.values())):
            raise InputError(f"{file}: a type in {_shown(name)} is damaged. Copy or save it again.")
        texts += [(name, key) for key, kind in types.items() if _is_in_heap(kind)]
        if not isinstance(node, h5py.h5d.DatasetID):
            continue
        layout = node.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
            raise _elsewhere(file, name)
        room -= node.get_space().get_simple_extent_npoints() * node.get_type().get_size()
        if room < 0:
            raise InputError(
                f"{file}: with {_shown(name)}, of shape {list(node.shape)}, its arrays would be "
                f"over {MOST_EXPANSION:,} times the size of the file. It is damaged, or was never "
                "written to the end. Copy or save it again."
            )
    if texts:
        with file.open() as stream, h5py.File(_HeapChecker(stream, file, root), "r") as checked:
            for name, key in texts:
                with suppress(OSError, LookupError, ValueError, TypeError, RuntimeError):
                    _read_through(checked[name], key)  # Its own reader says what else is wrong.


class _HeapChecker(io.RawIOBase):
    """A file that checks each heap of text as libhdf5 asks for it.

    libhdf5 steps through a heap by its objects' sizes, and for ever if a step is 0.
    """

    def __init__(self, stream: io.BufferedReader, file: InputFile, root: Any) -> None:
        self._stream, self._file = stream, file
        self._length_bytes = root.id.get_create_plist().get_sizes()[1]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, count = self._stream.tell(), self._stream.readinto(buffer)
        if bytes(buffer[:5]) == b"GCOL\x01":
            self._stream.seek(start)
            self._check(self._stream.read(min(self._length(buffer, 0), self._file.size)), start)
            self._stream.seek(start + count)
        return count

    def _check(self, heap: bytes, start: int) -> None:
        at = 16
        while at + 16 <= len(heap):
            size, is_free = self._length(heap, at), heap[at : at + 2] == b"\0\0"
            step = size if is_free else 16 + (size + 7) // 8 * 8
            if not 0 < step <= len(heap) - at:
                raise InputError(
                    f"{self._file} is damaged: its text at byte {start + at:,} has an impossible "
                    "size. Copy or save it again."
                )
            at += step

    def _length(self, heap: Any, at: int) -> int:
        return int.from_bytes(heap[at + 8 : at + 8 + self._length_bytes], "little")


def _read_through(node: Any, attribute: bytes | None) -> None:
    if attribute is not None:
        node.attrs.get(attribute)
        return
    for start in range(0, len(node) if node.ndim else 1, _TEXTS_AT_ONCE):
        node[slice(start, start + _TEXTS_AT_ONCE) if node.ndim else ()]


def _types(node: Any) -> dict[bytes | None, Any]:
    """Those of its attributes, by name, and under None an array's own."""
    from h5py import h5a, h5d

    attributes = [h5a.open(node, index=number) for number in range(h5a.get_num_attrs(node))]
    own = {None: node.get_type()} if isinstance(node, h5d.DatasetID) else {}
    return {**{one.name: one.get_type() for one in attributes}, **own}


def _is_in_heap(kind: Any) -> bool:
    from h5py import h5t

    if kind.get_class() == h5t.STRING:
        return bool(kind.is_variable_str())
    return kind.get_class() in (h5t.VLEN, h5t.COMPOUND, h5t.ARRAY)


def _would_crash(kind: Any) -> bool:
    """libhdf5 ends the process on reading a variable-length type that is neither text nor a list.

    Only the encoded type shows which it is: 0, in the low bits of its fourth byte, is a list.
    """
    from h5py import h5t

    return bool(kind.get_class() == h5t.VLEN and kind.encode()[3] & 0x0F)


def _elsewhere(file: InputFile, name: bytes) -> InputError:
    return InputError(
        f"{file}: {_shown(name)} is kept in another file, and such links are not followed. "
        "Save everything in one file."
    )


def _shown(name: bytes) -> str:
    return repr(name.decode(errors="replace")[:200])
