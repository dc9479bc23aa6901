"""Reading a node's facts. Any of it may hang or crash, so it runs in a child process."""

import importlib
import os
import pickle
import platform
import resource
import shutil
import socket
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from orchestra import __version__
from orchestra.nodes.facts import CPU, Build, Driver, Gpu, Host, Needs

if TYPE_CHECKING:
    import torch

    from orchestra.contract.workload import Workload

_CPU_INFO = Path("/proc/cpuinfo")
_BF16_FLAGS = frozenset({"amx_bf16", "avx512_bf16"})


def core_versions() -> dict[str, str]:
    ray = installed_versions(["ray"]).get("ray", "")
    return {"Python": platform.python_version(), "Ray": ray, "Orchestra": __version__}


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def imported_version(name: str) -> str:
    version = getattr(importlib.import_module(name), "__version__", None)
    return str(version or installed_versions([name]).get(name, ""))


def host(needs: Needs) -> Host:
    scratch = Path(needs.scratch_dir or tempfile.gettempdir())
    existing = next(path for path in (scratch, *scratch.parents) if os.path.exists(path))
    return Host(
        shared_memory=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        scratch=str(scratch),
        scratch_free=shutil.disk_usage(existing).free,
        scratch_writable=existing.is_dir() and os.access(existing, os.W_OK),
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        gloo_address=_gloo_address() if needs.many_hosts and needs.device == CPU else None,
        bf16=not _BF16_FLAGS.isdisjoint(_cpu_info("flags").split()),
    )


def interfaces() -> dict[str, list[str]]:
    """Each network interface's addresses, IPv4 first."""
    families = socket.AF_INET, socket.AF_INET6
    return {
        name: [one.address for family in families for one in found if one.family == family]
        for name, found in psutil.net_if_addrs().items()
    }


def _gloo_address() -> str | None:
    """The address that Gloo would give its peers."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return next(iter(interfaces().get(names.split(",")[0], [])), None)
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:
        return "127.0.0.1"


def build() -> Build:
    import torch

    cuda = torch.version.cuda
    major, minor = map(int, cuda.split(".")[:2]) if cuda else (0, 0)
    # `get_arch_list` is empty when CUDA cannot start, which is when it is wanted most.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return Build(
        version=str(torch.__version__),
        cuda=(major, minor) if cuda else None,
        targets=tuple((flags or "").split()),
        rocm=bool(torch.version.hip),
        machine=platform.machine().lower(),
    )


def gpu() -> tuple[Gpu, str]:
    """The one visible GPU as CUDA sees it, and its UUID."""
    import torch

    properties = torch.cuda.get_device_properties(0)
    free, total = torch.cuda.mem_get_info(0)
    architecture = properties.gcnArchName.partition(":")[0] if torch.version.hip else None
    found = Gpu(properties.name, (properties.major, properties.minor), free, total, architecture)
    return found, f"GPU-{properties.uuid}"


def nvml(name: str, known: Gpu | None) -> tuple[Driver, Gpu | None]:
    """What NVML adds to the GPU of that UUID or index. It answers even when CUDA cannot start."""
    import pynvml

    pynvml.nvmlInit()
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    version = tuple(map(int, pynvml.nvmlSystemGetDriverVersion().split(".")))
    with suppress(pynvml.NVMLError):  # Many GPUs keep no error counts.
        handle = (
            pynvml.nvmlDeviceGetHandleByIndex(int(name))
            if name.isdigit()
            else pynvml.nvmlDeviceGetHandleByUUID(name)
        )
        if known is None:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            known = Gpu(pynvml.nvmlDeviceGetName(handle), capability, memory.free, memory.total)
        errors = pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
        known = replace(known, uncorrected_errors=errors)
        known = replace(known, remapping_failed=bool(pynvml.nvmlDeviceGetRemappedRows(handle)[3]))
    return Driver(version, (cuda // 1000, cuda % 1000 // 10)), known


def processor() -> str:
    return _cpu_info("model name") or platform.machine()


def _cpu_info(name: str) -> str:
    with suppress(OSError), _CPU_INFO.open() as lines:
        for line in lines:
            if line.startswith(name):
                return line.partition(":")[2].strip()
    return ""


def torch_device(name: str) -> "torch.device":
    import torch

    return torch.device(CPU if name == CPU else "cuda:0")


def unpack(packed: Any) -> "Workload":
    workload: Workload = pickle.loads(packed) if isinstance(packed, bytes) else packed
    return workload


def loads(packed: Any) -> bool:
    return unpack(packed) is not None


def own_check(packed: Any, index: int, device: str) -> str:
    detail = list(unpack(packed).checks())[index].function(torch_device(device))
    if isinstance(detail, bool) and not detail:
        raise AssertionError("it returned False")
    return detail if isinstance(detail, str) else ""
