"""Runs the named suites, or all of them, and prints their tables as Markdown."""

import argparse
import importlib
import time

from benchmarks.table import print_table

# Each module has a TITLE and rows().
SUITES = (
    "training",
    "large_state",
    "pictures",
    "storage",
    "restarts",
    "cluster",
    "goodput",
    "peers",
    "nodes",
    "scale",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    names = parser.parse_args().suites or SUITES
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    for name in names:
        began, suite = time.monotonic(), importlib.import_module(f"benchmarks.{name}")
        print_table(suite.TITLE, suite.rows())
        print(f"\n({name} took {time.monotonic() - began:.0f} s)")


main()
