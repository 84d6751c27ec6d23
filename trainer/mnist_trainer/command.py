"""From mnist-train's flags to the supervisor that carries them out."""

import argparse
import functools
import logging

from mnist_supervisor.main import Invocation, Supervised
from mnist_trainer.config import ignored_fields, read_config, stated_manifest
from mnist_trainer.flags import override, parse_flags
from mnist_trainer.launchers.script_flags import is_remote
from mnist_trainer.recipe.resolve import check
from mnist_trainer.training.preload import preload

log = logging.getLogger(__name__)


def make_worker(arguments: list[str], invocation: Invocation) -> Supervised:
    """Or the exit code of a run that went to a cluster."""
    flags = parse_flags(arguments)
    invocation.report_file = flags.report or invocation.report_file
    if is_remote(flags):
        return _submit(flags)
    if flags.nnodes:
        log.info("ignoring --nnodes, which only --remote uses")
    config = read_config(flags)
    if not config.spec.script:
        check(config.spec)
    if config.mode != "pod" and 0 in config.ranks and (ignored := ignored_fields(config.spec)):
        log.info("ignoring what only a cluster uses: %s", ", ".join(ignored))
    if config.spec.script:
        return invocation.supervise_command(config, config.spec.script.command)
    return invocation.supervise_forks(config, functools.partial(preload, config))


def _submit(flags: argparse.Namespace) -> int:
    from mnist_trainer.launchers.remote import submit

    manifest = stated_manifest(flags)
    spec = override(manifest.spec, flags)
    check(spec)
    return submit(manifest, spec, flags)
