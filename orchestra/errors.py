"""Errors that a user can act on. Each holds one message: what, where, and the remedy."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

# A URL that went through `Path` has one slash. In a bucket's address, `?` alone is a wildcard.
_USER = re.compile(r"(:/+)[^/\s]*@")
_QUERY = re.compile(r"(?i)((?<!\bs3)(?<!\bgs):/[^\s?#]*[?#]|:/[^\s?]*\?(?=[\w.-]+=))[^\s'\"]+")


def masked(text: str) -> str:
    """The text, less the user, password, query and fragment of each URL in it."""
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***@", text))


_MACHINERY = re.compile(
    r"/(orchestra/(training/|blocks/|cluster/|commands/|inference/|supervision/|preparation/"
    r"|runs/|errors)|site-packages/torch/|contextlib)"
)


class OrchestraError(Exception):
    """The base of every error that Orchestra raises on purpose."""

    exit_status = 1

    def __str__(self) -> str:
        """It may quote whatever the user typed, and goes to logs and to the run's journal."""
        return masked(super().__str__())


class ConfigError(OrchestraError):
    """A setting, recipe or workload definition is wrong."""

    exit_status = 2


class InputError(OrchestraError):
    """An input file is missing or cannot be used."""

    exit_status = 2


class NodeCheckError(OrchestraError):
    """Too few nodes passed their checks."""

    exit_status = 3


class StorageError(OrchestraError):
    """Storage refused a read or a write, or holds something damaged."""


class RunLostError(StorageError):
    """Another driver has the run now."""


class DamagedBlockError(StorageError):
    """A block does not match its checksum."""

    def __init__(self, message: str, block: str) -> None:
        super().__init__(message, block)
        self.block = block

    def __str__(self) -> str:
        return str(self.args[0])


class TrainingError(OrchestraError):
    """Training met a fault that a restart does not cure."""


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Give what a workload's own code raises a type, and keep its traceback."""
    try:
        yield
    except OrchestraError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{failure}: {error}. Correct the path.") from error
    except (Exception, SystemExit) as error:
        raise OrchestraError(f"{failure}.\n{users_traceback(error)}") from error


def users_traceback(error: BaseException) -> str:
    """The traceback from the workload's first frame on, if the error passed through one."""
    trace = traceback.TracebackException.from_exception(error)
    theirs = [i for i, frame in enumerate(trace.stack) if not _MACHINERY.search(frame.filename)]
    trace.stack = traceback.StackSummary.from_list(trace.stack[min(theirs, default=0) :])
    return "".join(trace.format()).rstrip()
