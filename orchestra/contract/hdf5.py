"""Refusing an HDF5 file that reaches into other files, or could not be read safely."""

from typing import Any

from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError

ANY_FILE_MAY_HOLD = 16 << 20
MOST_EXPANSION = 2000
"""Bytes of arrays for each byte of the file. gzip, on nothing but zeros, reaches 1,032."""


def check_hdf5(file: InputFile, root: Any) -> None:
    """Call this on a newly opened `h5py.File`, before looking inside. It reads no array.

    Blocks are known by their input files' content, so they must not depend on any other file.
    """
    import h5py

    names: list[bytes] = []
    root.id.links.visit(names.append)
    room = ANY_FILE_MAY_HOLD + MOST_EXPANSION * file.size
    kinds = {name: root.id.links.get_info(name).type for name in names}
    for name, kind in kinds.items():
        if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise _elsewhere(file, name)
    for name in (b"/", *(name for name in names if kinds[name] == h5py.h5l.TYPE_HARD)):
        node = h5py.h5o.open(root.id, name)
        if any(map(_would_crash, _types(node))):
            raise InputError(f"{file}: a type in {_shown(name)} is damaged. Copy or save it again.")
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


def _types(node: Any) -> list[Any]:
    """Those of its attributes, and an array's own."""
    from h5py import h5a, h5d

    holders = [h5a.open(node, index=number) for number in range(h5a.get_num_attrs(node))]
    return [one.get_type() for one in holders + [node] * isinstance(node, h5d.DatasetID)]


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
