"""The `orchestra` command with the node checks cut out, to show what they cost."""

from orchestra.cli import main
from orchestra.nodes.check_round import CheckRound


def pass_all(self, packed):
    self._open()


if __name__ == "__main__":
    CheckRound.run = pass_all
    raise SystemExit(main())
