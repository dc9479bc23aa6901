"""Whether a build's kernels can run on a GPU under its driver, and which build's can."""

import re

from orchestra.nodes.facts import Build, Driver, Gpu, Version
from orchestra.nodes.findings import Finding, Status

_RELEASE = "torch 2.13"
_MODERN = {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)}
PUBLISHED = {
    (12, 6): {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)},
    (12, 9): {**_MODERN, "aarch64": (80, 90, 100, 120)},
    (13, 0): _MODERN,
    (13, 2): _MODERN,
}
"""The cubins of that release's Linux builds, by CUDA version and machine."""
_OLDEST_DRIVER = {10: (440, 33), 11: (450, 80, 2), 12: (525,), 13: (580,)}
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}
_TARGET = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def judge_driver(build: Build, driver: Driver, gpu: Gpu | None) -> Finding:
    assert build.cuda
    detail = f"driver {dotted(driver.version)} (CUDA {dotted(driver.cuda)}) under {describe(build)}"
    if _driver_runs(driver, build.cuda):
        return Finding("driver", Status.PASS, detail)
    remedy = f"Upgrade to {_driver_for(build.cuda)}"
    if gpu and (others := [b for b in _fitting(gpu, build.machine) if _driver_runs(driver, b)]):
        remedy += f", or install {_install(others)}"
    return Finding("driver", Status.FAIL, f"{detail}: the driver is too old", f"{remedy}.")


def judge_kernels(build: Build, driver: Driver | None, gpu: Gpu) -> Finding:
    if build.rocm:
        if gpu.architecture in {target.partition(":")[0] for target in build.targets}:
            return Finding("kernels", Status.PASS, f"{gpu.name} runs {gpu.architecture}")
        detail = f"{gpu.name} is {gpu.architecture}, but {_contents(build)}"
        return Finding("kernels", Status.FAIL, detail, f"Install a build for {gpu.architecture}.")
    which = f"{gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})"
    fitting = [target for target in build.targets if _fits(target, gpu.capability)]
    cubins = [target for target in fitting if target.startswith("sm_")]
    if cubins and gpu.capability in _JETSONS and gpu.capability not in map(_version, cubins):
        detail = f"{which} is a Jetson, which may not run {cubins[-1]} of {describe(build)}"
        return Finding("kernels", Status.WARN, detail, "Prefer NVIDIA's torch build for JetPack.")
    if cubins:
        return Finding("kernels", Status.PASS, f"{which} runs {cubins[-1]} of {describe(build)}")
    remedy = another_build(build, driver, gpu)
    if not fitting:
        return Finding("kernels", Status.FAIL, f"{which} cannot run: {_contents(build)}", remedy)
    detail = f"{which} has only PTX ({fitting[-1]}) in {describe(build)}"
    if driver and build.cuda and driver.cuda < build.cuda:
        return Finding(
            "kernels",
            Status.FAIL,
            f"{detail}, which is too new for a driver of CUDA {dotted(driver.cuda)}",
            f"{remedy} A newer driver, for CUDA {dotted(build.cuda)}, would run this build.",
        )
    return Finding("kernels", Status.WARN, f"{detail}, so kernels compile at first use", remedy)


def another_build(build: Build, driver: Driver | None, gpu: Gpu | None) -> str:
    """The remedy for a build that cannot drive the GPU."""
    if gpu is None:
        return "Install a build of torch for this GPU: https://pytorch.org/get-started."
    architecture = f"TORCH_CUDA_ARCH_LIST={dotted(gpu.capability)}"
    if build.name != "torch":
        return f"Build {build.name} again with {architecture}."
    fitting = _fitting(gpu, build.machine)
    if not fitting:
        return (
            f"No published build of {_RELEASE} fits this GPU. "
            f"Use another GPU, or build torch from source with {architecture}."
        )
    runnable = [cuda for cuda in fitting if driver is None or _driver_runs(driver, cuda)]
    if not runnable:
        return (
            f"A newer driver is needed: upgrade to {_driver_for(fitting[0])}, "
            f"then install {_install(fitting[:1])}."
        )
    later = [cuda for cuda in fitting if cuda not in runnable]
    aside = f" {_tag(later[0])} needs {_driver_for(later[0])}." if later else ""
    return f"Install {_install(runnable)}.{aside}"


def describe(build: Build) -> str:
    toolkit = f" for CUDA {dotted(build.cuda)}" if build.cuda and "+" not in build.version else ""
    return f"{build.name} {build.version}{toolkit}"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join([*map(str, version[:2]), *(f"{part:02}" for part in version[2:])])


def _contents(build: Build) -> str:
    return f"{describe(build)} has kernels only for {' '.join(build.targets) or 'the CPU'}"


def _version(target: str) -> Version | None:
    match = _TARGET.fullmatch(target)
    return (int(match[2]), int(match[3])) if match else None


def _fits(target: str, capability: Version) -> bool:
    if (built := _version(target)) is None:
        return False
    if built == (10, 1) and capability == (11, 0):  # CUDA 13 renumbered this GPU.
        return True
    if target.endswith("a"):
        return capability == built
    if target.startswith("compute_") and not target.endswith("f"):
        return capability >= built
    return capability[0] == built[0] and capability[1] >= built[1]


def _fitting(gpu: Gpu, machine: str) -> list[Version]:
    return [
        cuda
        for cuda, targets in PUBLISHED.items()
        if any(_fits(f"sm_{target}", gpu.capability) for target in targets.get(machine, ()))
    ]


def _driver_runs(driver: Driver, cuda: Version) -> bool:
    """Within a major version, an older driver still runs cubins."""
    oldest = _OLDEST_DRIVER.get(cuda[0])
    return driver.version >= oldest if oldest else driver.cuda[0] >= cuda[0]


def _driver_for(cuda: Version) -> str:
    oldest = _OLDEST_DRIVER.get(cuda[0])
    return f"driver {dotted(oldest)} or later" if oldest else f"a driver for CUDA {cuda[0]}"


def _tag(cuda: Version) -> str:
    return f"cu{cuda[0]}{cuda[1]}"


def _install(builds: list[Version]) -> str:
    index = f"https://download.pytorch.org/whl/{_tag(builds[0])}"
    return (
        f"{_RELEASE} built for {' or '.join(map(_tag, builds))} "
        f"(pip install --force-reinstall 'torch==2.13.*' --index-url {index})"
    )
