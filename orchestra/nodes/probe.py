"""Running things on a device: operators, a timed multiply, and an all-reduce."""

import math
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from orchestra.nodes.facts import CPU
from orchestra.nodes.gather import interfaces, processor, torch_device
from orchestra.training import process_group
from orchestra.training.messages import Meeting

_WIDTH = 32
# cuDNN may use TF32, which keeps ten bits.
_TOLERANCE = 1e-2
_TIMED_S = 0.05
_SUMMED = {CPU: 1 << 18, "cuda": 1 << 23}
_ROUNDS = 3


def _fft(x: Tensor, w: Tensor) -> Tensor:
    n = 2 * _WIDTH
    result: Tensor = torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(w, n), n)
    return result


def _conv(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv1d(x, w[:, None, :4], groups=_WIDTH)


def _recurrent(kind: type[nn.GRU | nn.LSTM]) -> Callable[[Tensor, Tensor], Tensor]:
    def run(x: Tensor, w: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            layer = kind(_WIDTH, _WIDTH, batch_first=True)
        result: Tensor = layer.to(x.device, x.dtype)(x @ w)[0]
        return result

    return run


def _attention(x: Tensor, w: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention((x @ w)[None], x[None], x[None])


def _scan(x: Tensor, w: Tensor) -> Tensor:
    decays, states = torch.exp(-functional.softplus(x @ w)), [torch.zeros_like(x[:, 0])]
    for decay, value in zip(decays.unbind(1), x.unbind(1), strict=True):
        states.append(torch.addcmul(value, decay, states[-1]))
    return torch.stack(states, 1).cumsum(1)


OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "matmul": lambda x, w: torch.tanh(x @ w),
    "fft": _fft,
    "conv": _conv,
    "gru": _recurrent(nn.GRU),
    "lstm": _recurrent(nn.LSTM),
    "attention": _attention,
    "scan": _scan,
}


def operator(name: str, device: str) -> None:
    """Raise unless the output and both gradients agree with the CPU's, in double precision."""
    found = _forward_and_backward(name, torch_device(device), torch.float32)
    expected = _forward_and_backward(name, torch.device(CPU), torch.float64)
    parts = "output", "input gradient", "weight gradient"
    for part, ours, right in zip(parts, found, expected, strict=True):
        error = float((ours - right).norm() / right.norm())
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"the {part} is off by {error:.1%} from the CPU's answer")


def _forward_and_backward(name: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, _WIDTH, _WIDTH, generator=generator)
    w = torch.randn(_WIDTH, _WIDTH, generator=generator) / math.sqrt(_WIDTH)
    inputs = [one.to(device, dtype).requires_grad_() for one in (x, w)]
    output = OPERATORS[name](*inputs)
    gradients = torch.autograd.grad(output.square().sum(), inputs)
    return [one.detach().to(CPU, torch.float64) for one in (output, *gradients)]


def speed(device: str) -> tuple[str, float]:
    """The device's kind, and its best rate in operations a second. A CPU uses one thread."""
    side = 256 if device == CPU else 4096
    matrix = torch.ones(side, side, device=torch_device(device))
    times: list[float] = []
    while len(times) < 5 or sum(times) < _TIMED_S:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    kind = processor() if device == CPU else torch.cuda.get_device_name(0)
    return kind, 2 * side**3 / min(times)


def listen(address: str) -> Meeting:
    return process_group.listen(address)


def all_reduce(
    meeting: Meeting, rank: int, size: int, device: str, limit_s: float, through: str | None
) -> float:
    """Raise unless the sum is right. Gives bytes a second. `through` is the address for Gloo."""
    if names := [name for name, addresses in interfaces().items() if through in addresses]:
        os.environ["GLOO_SOCKET_IFNAME"] = names[0]
    target = torch_device(device)
    process_group.join_group(meeting, rank, size, target, limit_s)
    expected, times = size * (size + 1) // 2, []
    for _ in range(_ROUNDS):
        values = torch.full([_SUMMED[target.type]], rank + 1, dtype=torch.int32, device=target)
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - started)
        if wrong := int((values != expected).sum()):
            raise ArithmeticError(f"{wrong:,} of the sums are not {expected}")
    dist.destroy_process_group()
    return values.nbytes / min(times)
