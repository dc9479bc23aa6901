"""The `orchestra` command with the node checks cut out, to show what they cost."""

from unittest.mock import Mock

from orchestra.cli import main
from orchestra.nodes.check_round import CheckRound
from orchestra.nodes.visit import Visit


def pass_all(self, packed):
    self.visits = [Visit(node, Mock()) for node in self.nodes]


if __name__ == "__main__":
    CheckRound.run = pass_all
    raise SystemExit(main())
