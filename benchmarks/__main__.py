"""Measure Orchestra beside its peers, and rewrite the table and chart of docs/performance.md."""

import argparse
import ast
import json
import logging
import multiprocessing
import os
import platform
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart, table
from benchmarks.figures import FIGURES
from tests.ray_nodes import keep_ray_local

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs/performance.md"
LEADING = ["loader", "loop", "models", "start", "commands", "memory", "scaling"]
ON_REQUEST = ["expression_prepare"]  # It needs 13 GB of disk.


def benchmarks():
    """The modules that define `rows`, found without importing them."""
    found = [
        path.stem
        for path in sorted(FOLDER.glob("*.py"))
        if any(getattr(node, "name", "") == "rows" for node in ast.parse(path.read_bytes()).body)
    ]
    return [name for name in LEADING if name in found] + [n for n in found if n not in LEADING]


def measure(name, quick, pipe):
    logging.getLogger("orchestra").addHandler(logging.NullHandler())
    with suppress(KeyboardInterrupt):
        for row in import_module(name).rows(quick):
            pipe.send(row)
        return
    sys.exit(1)


def run(module, quick):
    """Its rows, and whether it ran to its end. A crash ends only the benchmark's own process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    # By its own name, because a spawned process does not import a package's `__main__`.
    target = import_module("benchmarks.__main__").measure
    process = context.Process(target=target, args=[module, quick, theirs])
    process.start()
    rows = []
    while process.is_alive() or ours.poll():
        if ours.poll(0.5):
            rows.append(ours.recv())
            print(table.sentence(rows[-1]), flush=True)
    return rows, process.exitcode == 0


def record(name, rows):
    """Whether the benchmark gave all the figures that the page shows of it."""
    try:
        page = table.rewritten(PAGE.read_text("utf-8"), FIGURES, {name: rows})
    except LookupError as error:
        print(f"  FAILED: {error}")
        return False
    PAGE.write_text(page, "utf-8")
    PAGE.with_suffix(".svg").write_text(chart.drawn(page, FIGURES), "utf-8")
    return True


def machine():
    return {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "ray")},
    }


def save_json(path, results, failed, quick):
    rows = [
        {"benchmark": name, **asdict(row), "ratio": row.ratio, "holds": row.holds}
        for name, rows in results.items()
        for row in rows
    ]
    document = {"format_version": 1, "machine": machine(), "quick": quick, "failed": failed}
    path.write_text(json.dumps({**document, "rows": rows}, indent=1) + "\n")


def parse(known):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--json", type=Path, help="also save every figure to this file")
    parser.add_argument("--quick", action="store_true", help="only see that they work")
    options = parser.parse_args()
    options.names = [name for word in options.names for name in word.split(",") if name]
    for name in set(options.names) - set(known):
        parser.error(f"there is no benchmark '{name}'. Choose from: {', '.join(known)}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write {options.json}. Name a file in a folder that exists")
    return options


def main():
    options = parse(known := benchmarks())
    keep_ray_local()
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", TQDM_DISABLE="1")
    results, failed = {}, []
    for name in options.names or [name for name in known if name not in ON_REQUEST]:
        print(name, flush=True)
        started = time.monotonic()
        results[name], finished = run(f"benchmarks.{name}", options.quick)
        print(f"  {'took' if finished else 'FAILED after'} {time.monotonic() - started:.0f} s")
        if not finished or not (options.quick or record(name, results[name])):
            failed.append(name)
        if options.json:
            save_json(options.json, results, failed, options.quick)
    verdicts = [row.holds for rows in results.values() for row in rows if row.target]
    print(f"{sum(verdicts)} of {len(verdicts)} targets hold.")
    if failed:
        print(f"Failed, and left as they were in {PAGE.name}: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The benchmarks that had finished are recorded.")
