"""mnist-train why."""

import json

from mnist_trainer.flags import Parser
from mnist_trainer.results.explanation import explain_folder
from mnist_trainer.results.running import RUN_HELP, exit_code_of, open_run_folder


def run_why(arguments: list[str]) -> int:
    """Returns the exit code, which is 0 however the run is doing."""
    return exit_code_of(lambda: _why(arguments))


def _why(arguments: list[str]) -> int:
    description = "Says why a run is slow or has failed, and where each rank's time goes."
    parser = Parser(prog="mnist-train why", description=description, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags = parser.parse_args(arguments)
    why = explain_folder(open_run_folder(flags.run))
    print(json.dumps(why.to_json(), indent=2) if flags.json else why)
    return 0
