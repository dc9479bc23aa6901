import pytest

from orchestra.supervision.choices import blames_compiler
from orchestra.supervision.faults import Evidence, Fault, diagnose
from orchestra.supervision.watchdog import Watchdog
from orchestra.training.failures import Kind, classify, may_be_device
from orchestra.training.messages import Beat, Failed, Halted, Lost, Stage


def failure(message, kind="RuntimeError"):
    return Failed((kind, "Exception"), message, "", 5, Stage.COMPUTE)


def watch(stages, seconds, warm=True, silent=(), moving=()):
    watchdog = Watchdog(timeout_s=10)
    for second in range(seconds):
        watchdog.pass_time(1)
        for rank, stage in enumerate(stages):
            if rank not in silent or second == 0:
                watchdog.hear(rank, Beat(3, second if rank in moving else 0, stage, warm))
    return watchdog.stuck()


def test_the_stuck_rank_is_the_one_that_is_not_waiting():
    assert watch([Stage.WAIT, Stage.COMPUTE, Stage.WAIT], 9) is None
    assert watch([Stage.WAIT, Stage.COMPUTE, Stage.WAIT], 15) == [1]
    assert watch([Stage.COMPUTE, Stage.WAIT], 15, silent=[1]) == [1]
    assert watch([Stage.WAIT, Stage.WAIT], 15) == []


def test_long_work_is_not_a_stall_but_has_a_limit():
    assert watch([Stage.WAIT, Stage.EVALUATE], 5000, moving=[1]) is None
    assert watch([Stage.SAVE, Stage.WAIT], 90) is None
    assert watch([Stage.COMPUTE, Stage.WAIT], 90, warm=False) is None
    assert watch([Stage.SAVE, Stage.WAIT], 110) == [0]


def test_a_pause_of_the_driver_is_not_held_against_a_rank():
    watchdog = Watchdog(timeout_s=10)
    watchdog.hear(0, Beat(3, 0, Stage.COMPUTE, True))
    watchdog.pass_time(3600)
    assert watchdog.stuck() is None


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory"),
        ("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'", "out_of_memory"),
        ("NCCL error: Failed to CUDA calloc 10485760 bytes", "out_of_memory"),
        ("NCCL error: Failed to CUDA malloc 536870912 bytes", "out_of_memory"),
        ("cuFFT error: CUFFT_ALLOC_FAILED", "out_of_memory"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "out_of_memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "out_of_memory"),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", "error"),
        ("CUDA error: no kernel image is available for execution on the device", "device"),
        ("NCCL watchdog: CUDA error: uncorrectable ECC error encountered", "device"),
        ("NCCL watchdog: CUDA error: device-side assert triggered", "error"),
        ("CUDA error: unspecified launch failure", "device"),
        ("CUDA error: unknown error", "device"),
        ("CUDA error: the launch timed out and was terminated", "device"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "device"),
        ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", "device"),
        ("NCCL error: ncclRemoteError", "network"),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1", "network"),
        ("mat1 and mat2 shapes cannot be multiplied", "error"),
    ],
)
def test_errors_are_sorted_by_their_text(message, kind):
    assert classify(failure(message)) == kind


def test_a_users_own_error_is_not_taken_for_the_networks():
    assert classify(failure("Connection closed by peer", "ValueError")) == "error"


def test_a_crash_in_the_first_step_is_held_against_the_compiler_but_not_a_kill():
    def death(step, crashed):
        return diagnose(Evidence(lost={0: Lost("", crashed=crashed)}, step=step - 1))

    assert blames_compiler(death(1, crashed=True))
    assert not blames_compiler(death(1, crashed=False))
    assert not blames_compiler(death(2, crashed=True))
    assert not blames_compiler(Fault(Kind.PREEMPTED, "", 1, 0.0))


def test_the_first_collective_has_a_short_limit_once_every_rank_is_there():
    assert watch([Stage.CONNECT, Stage.CONNECT], 15, warm=False) == []
    assert watch([Stage.CONNECT, Stage.SETUP], 90, warm=False) is None
    assert watch([Stage.CONNECT, Stage.SETUP], 110, warm=False) == [1]


def test_a_lone_rank_that_waits_is_waiting_for_its_device():
    assert watch([Stage.WAIT], 15) == [0]


def test_every_dead_rank_is_named_with_how_the_first_died():
    crash = Lost("Segmentation fault", crashed=True, output="loading\nbad pointer\n")
    nodes, halts = dict(enumerate("abcd")), {0: Halted(4, True, "")}
    fault = diagnose(Evidence(lost={2: crash, 1: Lost("Killed")}, halts=halts, nodes=nodes, step=4))
    assert (fault.rank, fault.node, fault.ranks, fault.step) == (2, "c", [1, 2, 3], 5)
    assert fault.detail == "Rank 2 died (Segmentation fault: bad pointer), and so did rank 1, 3"


def test_any_error_of_cudas_but_an_assertion_casts_doubt_on_the_gpu():
    assert may_be_device(failure("CUDA error: an illegal memory access was encountered"))
    assert may_be_device(failure("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"))
    assert not may_be_device(failure("CUDA error: device-side assert triggered"))
    assert not may_be_device(failure("mat1 and mat2 shapes cannot be multiplied"))


def test_blame_goes_to_the_cause_and_not_to_its_echo():
    echo, alive = failure("gloo: Connection closed by peer"), Halted(4, True, "")
    nodes = {0: "a", 1: "b", 2: "c"}
    silent = diagnose(Evidence({0: echo, 2: echo}, halts={0: alive, 2: alive}, nodes=nodes))
    assert (silent.kind, silent.rank, silent.node) == ("worker_died", 1, "b")
    bug = diagnose(Evidence({0: echo, 2: failure("oops", "KeyError")}, nodes=nodes))
    assert (bug.kind, bug.rank) == ("error", 2)
