"""The `mnist-operator` command."""

import argparse
import asyncio
import gc
import sys
from importlib.metadata import version

from mnist_api.worker import one_line
from mnist_operator.settings import ChartSettings


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="mnist-operator",
        description="Runs MnistTrainings. The Helm chart configures it through MNIST_OPERATOR_* variables.",
    )
    parser.add_argument("--version", action="version", version=version("mnist-operator"))
    parser.parse_args()
    try:  # every install has this command, with or without what it needs
        from mnist_operator.app import configure_logging, run
    except ModuleNotFoundError as error:
        sys.exit(f"mnist-operator: {error.name} is not installed: pip install 'mnist-operator[operator]'")
    try:
        settings = ChartSettings.from_environment()
        settings = settings.replace(
            defaults=settings.defaults.replace(ends_hangs_early=True, serves_claims=True)
        )
    except ValueError as error:
        sys.exit(f"mnist-operator: correct the MNIST_OPERATOR_* variables: {one_line(str(error))}")
    # The API server stores free-form fields 10,000 levels deep, and one such run would fail every listing.
    sys.setrecursionlimit(12_000)
    # Decoded JSON is many objects and no cycles. At the default pace the collector would walk the whole
    # cache again and again during a burst.
    gc.freeze()
    gc.set_threshold(50_000)
    configure_logging()
    asyncio.run(run(settings))


if __name__ == "__main__":
    main()
