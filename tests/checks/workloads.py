"""Workloads that meet trouble on a node whose environment has ODD set."""

import os
import time

import orchestra
from tests.workloads import Toy


class NeedsPackage(Toy):
    packages = ("wavelets",)


def _ask_licence_server(device):
    while os.environ.get("ODD"):
        time.sleep(1)
    return f"granted for {device}"


class NeedsLicence(Toy):
    def checks(self):
        return [orchestra.Check("licence", _ask_licence_server, "Start the licence server.")]


class Fussy(Toy):
    def step(self, model, batch):
        if os.environ.get("ODD"):
            raise OSError("libfast.so: undefined symbol")
        return super().step(model, batch)


class Unusable(Toy):
    packages = ("a_package_that_nobody_has",)

    def source(self):
        raise AssertionError("the input was read")
