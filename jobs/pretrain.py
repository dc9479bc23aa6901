"""`orchestra pretrain`, for `ray job submit`. It also works in a checkout that is not installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from orchestra.cli import main

    sys.exit(main(["pretrain", *sys.argv[1:]]))
