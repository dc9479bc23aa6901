"""Verdicts on one device, and the precision that several have in common."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from orchestra.cluster.job import CRASHED, HUNG, Outcome
from orchestra.config.schema import AUTO
from orchestra.nodes.builds import another_build, describe, judge_driver, judge_kernels
from orchestra.nodes.facts import CPU, DeviceFacts, Gpu, Needs
from orchestra.nodes.findings import Finding, Status
from orchestra.runs.progress import size

_BUSY_SHARE, _SHARED_SHARE = 0.2, 0.8
_TENSOR_CORES, _AMPERE = (7, 0), (8, 0)
_RESET = "Have the GPU reset (nvidia-smi -r) or replaced."
_FREE_IT = "End the process that holds it; nvidia-smi lists them."
_REMEDIES = {
    "no kernel image": "A library has no kernels for this GPU. Build it again on this node, "
    "with TORCH_CUDA_ARCH_LIST set to the GPU's capability.",
    "unsupported toolchain": "A library's PTX is newer than the driver. Upgrade the driver, "
    "or build the library again for this GPU.",
    "driver on your system is too old": "Upgrade the NVIDIA driver.",
    "system not yet initialized": "The NVLink fabric is not ready. Start nvidia-fabricmanager, "
    "in the driver's version.",
    "version mismatch": "The NVIDIA driver was upgraded while it was loaded. Restart the node.",
    "failed to initialize nvml": "Restart the container, or the node.",
    "uncorrectable": _RESET,
    "out of memory": _FREE_IT,
    "cublas_status_alloc_failed": _FREE_IT,
    "busy or unavailable": _FREE_IT,
    "shared memory": "Enlarge /dev/shm.",
}
_LONGER = "If it really takes that long, raise cluster.stall_timeout_s."


def common_precision(asked: str, gpus: Collection[Gpu]) -> str:
    if asked != AUTO:
        return asked
    lowest = min((gpu.capability for gpu in gpus), default=(0, 0))
    return "bf16" if lowest >= _AMPERE else "fp16" if lowest >= _TENSOR_CORES else "fp32"


def compiles_well(gpu: Gpu) -> bool:
    return gpu.capability >= _AMPERE


def remedy_for(error: str, otherwise: str) -> str:
    return next((cure for text, cure in _REMEDIES.items() if text in error.lower()), otherwise)


def judge_device(device: str, facts: DeviceFacts, needs: Needs) -> list[Finding]:
    if facts.build is None:
        return []
    if device == CPU:
        return [*_operators(facts, []), *_own_checks(facts, needs)]
    rules = list(_rules(facts))
    findings = [*rules, *_start(facts, rules), *_operators(facts, rules)]
    if facts.operators and not any(outcome.error for outcome in facts.operators.values()):
        findings = [_outranked(finding) for finding in findings]
    if facts.gpu:
        findings += [*_health(facts.gpu), *_features(facts.gpu, needs)]
    return [replace(finding, gpu=device) for finding in [*findings, *_own_checks(facts, needs)]]


def judge_idle_gpus(facts: DeviceFacts, gpus: int, needs: Needs) -> Iterator[Finding]:
    if gpus and needs.device_is_auto and facts.build and not facts.build.has_gpu_code:
        detail = f"{describe(facts.build)} is a CPU build, so the node's GPUs stay idle"
        yield Finding("kernels", Status.WARN, detail, another_build(facts.build, None, None))


def _rules(facts: DeviceFacts) -> Iterator[Finding]:
    build, driver, gpu = facts.build, facts.driver, facts.gpu
    assert build
    if not build.has_gpu_code:
        detail = f"{describe(build)} is a CPU build, and cannot drive {gpu.name if gpu else 'it'}"
        yield Finding("kernels", Status.FAIL, detail, another_build(build, driver, gpu))
        return
    if driver and build.cuda:
        yield judge_driver(build, driver, gpu)
    if gpu:
        yield judge_kernels(build, driver, gpu)


def _outranked(rule: Finding) -> Finding:
    """The rules only predict what the probe finds out."""
    if rule.status is not Status.FAIL:
        return rule
    return replace(rule, status=Status.WARN, detail=f"{rule.detail}; yet the operators ran")


def _start(facts: DeviceFacts, rules: list[Finding]) -> Iterator[Finding]:
    if facts.start_error and not any(rule.status is Status.FAIL for rule in rules):
        remedy = remedy_for(facts.start_error, "See whether nvidia-smi works on the node.")
        yield Finding("cuda", Status.FAIL, f"CUDA did not start: {facts.start_error}", remedy)


def _operators(facts: DeviceFacts, rules: list[Finding]) -> Iterator[Finding]:
    for name, outcome in facts.operators.items():
        if outcome.error:
            foreseen = [rule.remedy for rule in rules if rule.status is not Status.PASS]
            remedy = foreseen[0] if foreseen else _cure(outcome)
            yield Finding("operators", Status.FAIL, f"{name}: {outcome.error}", remedy)
            return
    if facts.operators:
        detail = f"{', '.join(facts.operators)}: right, forward and backward"
        yield Finding("operators", Status.PASS, detail)


def _cure(outcome: Outcome) -> str:
    reinstall = "Install torch again on this node; if that does not help, suspect the hardware."
    return remedy_for(outcome.error, f"{reinstall} {_LONGER * (HUNG in outcome.kinds)}".rstrip())


def _own_checks(facts: DeviceFacts, needs: Needs) -> Iterator[Finding]:
    for check, outcome in zip(needs.checks, facts.checks, strict=False):
        if not outcome.error:
            yield Finding(check.name, Status.PASS, outcome.value or "passed")
            continue
        remedy = check.remedy or remedy_for(outcome.error, "Repair the node, or the check.")
        if CRASHED in outcome.kinds and not check.remedy:
            remedy = "Install the libraries that the check uses again on this node."
        if HUNG in outcome.kinds:
            remedy += f" {_LONGER}"
        status = Status.FAIL if check.required else Status.WARN
        yield Finding(check.name, status, outcome.error, remedy)


def _health(gpu: Gpu) -> Iterator[Finding]:
    share = gpu.free / max(gpu.total, 1)
    status = Status.FAIL if share < _BUSY_SHARE else Status.WARN
    status, remedy = (Status.PASS, "") if share >= _SHARED_SHARE else (status, _FREE_IT)
    detail = f"{size(gpu.free)} of {size(gpu.total)} free"
    yield Finding("gpu memory", status, detail, remedy, figure=gpu.free)
    if gpu.remapping_failed:
        yield Finding("gpu health", Status.FAIL, "it has no spare memory rows left", _RESET)
    elif gpu.uncorrected_errors:
        detail = f"{gpu.uncorrected_errors} uncorrected memory errors since the driver was loaded"
        yield Finding("gpu health", Status.WARN, detail, _RESET)


def _features(gpu: Gpu, needs: Needs) -> Iterator[Finding]:
    best = common_precision(AUTO, [gpu])
    lack = {"bf16": best != "bf16", "fp16": best == "fp32"}.get(needs.precision)
    if lack:
        how = "is emulated" if needs.precision == "bf16" else "has no tensor cores"
        remedy = f"Set train.precision=auto, which gives {best} here."
        yield Finding("precision", Status.WARN, f"{needs.precision} {how} on {gpu.name}", remedy)
    else:
        yield Finding("precision", Status.PASS, common_precision(needs.precision, [gpu]))
    if needs.compile and not compiles_well(gpu):
        refused = gpu.capability < _TENSOR_CORES
        detail = f"torch.compile {'cannot run' if refused else 'is not supported'} on {gpu.name}"
        status = Status.FAIL if refused else Status.WARN
        yield Finding("compile", status, detail, "Set train.compile=false.")
