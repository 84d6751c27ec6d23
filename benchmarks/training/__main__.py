"""Runs parts of the training suite, on the CPU or on GPUs."""

import argparse
import time

from benchmarks.table import print_table
from benchmarks.training import PARTS, TITLE, USUAL, rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--gpus", type=int, default=0, metavar="N", help="how many GPUs there are to use")
    parser.add_argument("--repeats", type=int, metavar="N", help="of each timed row, in place of 5 or 7")
    flags, began = parser.parse_args(), time.monotonic()
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"no part {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
    if flags.repeats is not None and flags.repeats < 1:
        parser.error("--repeats must be 1 or more")
    print_table(TITLE, rows(flags.parts or USUAL, gpus=flags.gpus, repeats=flags.repeats))
    print(f"\n(took {time.monotonic() - began:.0f} s)")


main()
