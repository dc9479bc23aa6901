"""Helpers that tests share."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def require(available, reason):
    """Skip for want of something outside the project, but never in CI."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_file(name):
    path = ROOT.parent / "shared" / name
    require(path.exists(), f"needs the real data in ../shared/{name}")
    return path


def program(name):
    path = shutil.which(name)
    require(path, f"needs the program {name}")
    return path
