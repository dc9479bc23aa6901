"""A GRU that, on a CPU, spends nothing on padding and finds each weight's gradient at once."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.autocast_mode import custom_bwd, custom_fwd
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class GRU(nn.GRU):
    """torch's one-layer GRU. Given `length`, its output beyond each row's end is arbitrary."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width, batch_first=True)

    def forward(  # type: ignore[override]
        self, input: Tensor, hx: Tensor | None = None, length: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The final state is returned only without `length`."""
        if length is None:
            return self._stock(input, hx)
        if not input.is_cpu or hx is not None:  # cuDNN's time goes by frames, not by rows.
            return self._stock(input, hx)[0], None
        run = (
            torch.compiler.disable(self._packed) if torch.compiler.is_compiling() else self._packed
        )
        return run(input, length), None

    def _stock(self, input: Tensor, hx: Tensor | None) -> tuple[Tensor, Tensor]:
        if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16:
            # Autocast would run cuDNN in fp16, whose gradients underflow with no loss scaling.
            with torch.autocast("cuda", enabled=False):
                return super().forward(input.float(), None if hx is None else hx.float())
        return super().forward(input, hx)

    def _packed(self, input: Tensor, length: Tensor) -> Tensor:
        frames, names = input.shape[1], self._flat_weights_names
        weight_ih, weight_hh, bias_ih, bias_hh = (getattr(self, name) for name in names)
        packed = pack_padded_sequence(input, length.clamp(1, frames), True, enforce_sorted=False)
        drive = nn.functional.linear(packed.data, weight_ih, bias_ih)
        states = _Recurrence.apply(drive, weight_hh, bias_hh, packed.batch_sizes.tolist())  # type: ignore[no-untyped-call]
        return pad_packed_sequence(packed._replace(data=states), True, total_length=frames)[0]


class _Recurrence(torch.autograd.Function):
    """On packed frames: time-major, with `rows[t]` rows at frame t, the longest first."""

    @staticmethod
    @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # type: ignore[untyped-decorator]
    def forward(ctx: Any, drive: Tensor, weight: Tensor, bias: Tensor, rows: list[int]) -> Tensor:
        width = weight.shape[1]
        gates, states = torch.empty_like(drive), drive.new_empty(len(drive), width)
        candidates, previous = torch.empty_like(states), torch.empty_like(states)
        state, transposed = drive.new_zeros(rows[0], width), weight.T.contiguous()
        frames = (one.split(rows) for one in (drive, gates, candidates, previous, states))
        for given, own, candidate, before, after in zip(*frames, strict=True):
            torch.addmm(bias, before.copy_(state[: len(own)]), transposed, out=own)
            own[:, :-width].add_(given[:, :-width]).sigmoid_()
            reset, update, recalled = own.chunk(3, dim=1)
            torch.addcmul(given[:, -width:], reset, recalled, out=candidate).tanh_()
            state = torch.lerp(candidate, before, update, out=after)
        ctx.rows = rows
        ctx.save_for_backward(weight, gates, candidates, previous)
        return states

    @staticmethod
    @once_differentiable
    @custom_bwd(device_type="cpu")  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dstates: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        weight, gates, candidates, previous = ctx.saved_tensors
        width, slope = weight.shape[1], torch.ops.aten.sigmoid_backward
        dgates, dcandidates = torch.empty_like(gates), torch.empty_like(candidates)
        carried = gates.new_zeros(ctx.rows[0], width)
        for start, stop in reversed(list(pairwise(accumulate(ctx.rows, initial=0)))):
            span = slice(start, stop)
            reset, update, recalled = gates[span].chunk(3, dim=1)
            dreset, dupdate, drecalled = dgates[span].chunk(3, dim=1)
            dstate, candidate = carried[: stop - start].add_(dstates[span]), candidates[span]
            slope(dstate * (previous[span] - candidate), update, grad_input=dupdate)
            dcandidate = torch.ops.aten.tanh_backward(
                dstate.addcmul(dstate, update, value=-1), candidate, grad_input=dcandidates[span]
            )
            slope(dcandidate * recalled, reset, grad_input=dreset)
            torch.mul(dcandidate, reset, out=drecalled)
            dstate.mul_(update).addmm_(dgates[span], weight)
        dweight, dbias = dgates.T @ previous, dgates.sum(0)
        dgates[:, -width:] = dcandidates  # Now it is the drive's gradient.
        return dgates, dweight, dbias, None
