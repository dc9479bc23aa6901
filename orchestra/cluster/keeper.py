"""The process that owns a private Ray instance: `python -m ... DIRECTORY CPUS SERVER MODULE...`.

It prints Ray's address, and then waits for input, or for its end, which comes even when
the driver is killed. It also ends if Ray dies. Ray's own shutdown leaves agents behind, so it
kills every descendant.
"""

import ctypes
import logging
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress

import psutil

from orchestra.cluster.fork_server import ForkServer

_PR_SET_CHILD_SUBREAPER = 36
_VITAL, _WATCH_S = ("raylet", "gcs_server"), 0.5


def main(directory: str, cpus: int, server: str, modules: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    forks = ForkServer(server, modules)  # It imports torch while Ray starts.
    done = threading.Event()

    def start() -> None:
        try:
            import ray

            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                # Ray opens its own directories to every user, so they lie inside a closed one.
                _temp_dir=os.path.join(directory, "ray"),
            )
            print(ray.get_runtime_context().gcs_address, file=answer, flush=True)
            # This thread must stay, because Ray's processes die with it.
            vital = [one for one in psutil.Process().children() if one.name() in _VITAL]
            while all(one.status() != psutil.STATUS_ZOMBIE for one in vital):
                time.sleep(_WATCH_S)
        except BaseException:
            traceback.print_exc()
        done.set()

    def watch_driver() -> None:
        os.read(0, 1)
        done.set()

    signal.signal(signal.SIGTERM, lambda *_: done.set())
    for job in (start, watch_driver):
        threading.Thread(target=job, daemon=True).start()
    done.wait()
    answer.close()  # The driver hears of it before anything else fails.
    forks.close()
    _kill_descendants()
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


def _kill_descendants() -> None:
    deadline = time.monotonic() + 10
    while (children := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=0.2)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4:])
