"""How ranks find each other, in training and in the node checks alike."""

import errno
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from orchestra.training.messages import Meeting

# The driver's watchdog finds a stuck rank; torch's time-out could only blame those who wait for it.
_NO_LIMIT_S = 24 * 3600
_listeners: dict[int, socket.socket] = {}


def listen(address: str) -> Meeting:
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
    return address, port


def join_group(
    meeting: Meeting, rank: int, size: int, device: torch.device, limit_s: float = _NO_LIMIT_S
) -> None:
    timeout, (address, port) = timedelta(seconds=limit_s), meeting
    listener = _listeners.pop(port).detach() if rank == 0 else None
    store = dist.TCPStore(  # type: ignore[attr-defined]
        address, port, size, rank == 0, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if size > 1:  # NCCL connects only at the first collective.
        dist.all_reduce(nothing := torch.zeros(1, device=device))
        nothing.item()
