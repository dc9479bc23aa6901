"""One rank's part in a trial all-reduce."""

import errno
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta

from orchestra.nodes.facts import CPU
from orchestra.nodes.gather import interfaces, torch_device

_VALUES = {"gloo": 1 << 18, "nccl": 1 << 23}
_ROUNDS = 3
_listeners: dict[int, socket.socket] = {}


@dataclass(frozen=True)
class Meeting:
    address: str
    port: int
    size: int
    backend: str
    limit_s: float


def listen(address: str) -> int:
    """Open a new port for rank 0. Left to itself, torch would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        # Behind a container's NAT, the address that others use is none of the node's own.
        listener = socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _listeners[port] = listener
    return port


def all_reduce(meeting: Meeting, rank: int, device: str, through: str | None) -> float:
    """Raise unless the sum is right. Gives bytes a second. `through` is the address for Gloo."""
    import torch
    import torch.distributed as dist

    if names := [name for name, addresses in interfaces().items() if through in addresses]:
        os.environ["GLOO_SOCKET_IFNAME"] = names[0]
    timeout = timedelta(seconds=meeting.limit_s)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        meeting.address,
        meeting.port,
        meeting.size,
        is_master=rank == 0,
        timeout=timeout,
        master_listen_fd=_listeners.pop(meeting.port).detach() if rank == 0 else None,
    )
    dist.init_process_group(
        meeting.backend, store=store, rank=rank, world_size=meeting.size, timeout=timeout
    )
    target = torch_device(CPU if meeting.backend == "gloo" else device)
    expected, times = meeting.size * (meeting.size + 1) // 2, []
    for _ in range(_ROUNDS):
        values = torch.full([_VALUES[meeting.backend]], rank + 1, dtype=torch.int32, device=target)
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - started)
        if wrong := int((values != expected).sum()):
            raise ArithmeticError(f"{wrong:,} of the sums are not {expected}")
    dist.destroy_process_group()
    return values.nbytes / min(times)
