"""What model FLOPs utilisation is measured against: a row's arithmetic, and the device's peak."""

import re
from contextlib import suppress

import numpy as np
import torch

from orchestra.blocks.loader import Reader
from orchestra.contract.workload import Workload
from orchestra.training.feed import Share
from orchestra.training.forward import build_model, make_forward
from orchestra.training.messages import Plan

# The makers' dense half-precision TFLOPS. The first pattern that matches a name applies.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100-SXM2": 125,
    "T4": 65,
}
_SAMPLED_ROWS = 8


def peak_flops(device_name: str, precision: str) -> float | None:
    if precision == "fp32" or "MIG" in device_name:
        return None
    known = (peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name))
    return next(known, 0) * 1e12 or None


def peak_rows_per_s(plan: Plan, reader: Reader, workers: int, device: torch.device) -> float | None:
    """None where the device's peak, or the model's arithmetic, is not known."""
    if device.type != "cuda":
        return None
    if peak := peak_flops(torch.cuda.get_device_name(device), plan.precision):
        count = min(_SAMPLED_ROWS, plan.micro_batch_size)
        rows = np.arange(count) * plan.workload.dataset.rows["train"] // count
        with suppress(Exception):  # If the fault is the workload's, its first step will show it.
            columns = {name: torch.from_numpy(v) for name, v in reader.gather(rows).items()}
            share = Share(torch.from_numpy(rows), columns)
            return workers * peak / flops_per_row(plan.workload, share, plan.precision, device)
    return None


def flops_per_row(workload: Workload, share: Share, precision: str, device: torch.device) -> float:
    """Three times the forward pass's matrix products, counted on a model that is thrown away."""
    from torch.utils.flop_counter import FlopCounterMode

    model, forward = (
        build_model(workload, device).train(),
        make_forward(workload, device, precision),
    )
    # The counter cannot see into cuDNN's recurrent layers.
    with torch.backends.cudnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        forward(model, share.batch(device, 0, True, 0))
    return 3 * int(counter.get_total_flops()) / len(share.ids)
