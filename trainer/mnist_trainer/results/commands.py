"""The command line of evaluate, predict, report and export."""

import argparse
import json
import logging
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.names import MANIFEST_FILE, MODEL_FILES, REPORT_FILE, RESULT_FILE
from mnist_api.ownership import is_report
from mnist_api.reasons import Reason
from mnist_api.result import SCRIPT_RESULT_FORMAT, Result
from mnist_store import Folder
from mnist_trainer.data import progress
from mnist_trainer.data.dataset import Split, invalid_data
from mnist_trainer.flags import Parser, add_data_flag
from mnist_trainer.results import samples
from mnist_trainer.results.running import RUN_HELP, complain, exit_code_of
from mnist_trainer.results.saved import (
    SavedRun,
    load_classifier,
    log_probabilities,
    open_finished,
    open_saved,
)
from mnist_trainer.results.scores import Scores, percent, score
from mnist_trainer.results.stored_scores import illustrated, read_scores
from mnist_trainer.user_code import for_saved_run

_RUNNERS_UP = 2
_ENDS_BYTES = 8 << 20
_EXPORTS = ("onnx", "safetensors")


def run_command(arguments: list[str]) -> int:
    """Returns the exit code."""
    logging.getLogger(progress.__name__).setLevel(logging.INFO)
    return exit_code_of(lambda: _run(_parser().parse_args(arguments)))


def _run(flags: argparse.Namespace) -> int:
    folder, result = open_finished(flags.run)
    if flags.action is _report and result.format_version == SCRIPT_RESULT_FORMAT:
        return _report_of_script(folder, result, flags)
    return int(flags.action(open_saved(flags.run, flags.code), flags))


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="mnist-train", allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    evaluate = commands.add_parser("evaluate", description="Scores a finished run, class by class.")
    predict = commands.add_parser("predict", description="Classifies pictures with a finished run.")
    report = commands.add_parser("report", description="Writes a finished run as one HTML page.")
    export = commands.add_parser("export", description="Writes a finished run's model for other programs.")
    for command, action in ((evaluate, _evaluate), (predict, _predict), (report, _report), (export, _export)):
        command.set_defaults(action=action)
        command.add_argument("run", metavar="RUN", help=RUN_HELP)
        text = "where a factory's Python files are, if not in the run's folder or this one"
        command.add_argument("--code", type=Path, action="append", default=[], metavar="PATH", help=text)
    for command in (evaluate, report):
        add_data_flag(command)
        add = command.add_argument
        add("--split", choices=("test", "validation", "train"), help="which of the run's images (test)")
        add("--dataset", metavar="PATH", help="where the run's own data is, if it has moved")
        add("--on", metavar="PATH", help="score on other labelled images: their test split, or else all")
        add("--encoding", metavar="NAME", help="the data's recipe.data.encoding, if it is not the run's")
    predict.add_argument(
        "images", metavar="IMAGE", nargs="+", type=Path, help="a picture, or a folder of them"
    )
    predict.add_argument("--as-is", action="store_true", help="only scale: do not invert, crop or centre")
    for command in (evaluate, predict):
        command.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"the page (RUN/{REPORT_FILE})")
    export.add_argument("--format", type=str.lower, choices=_EXPORTS, help="by default that of --to, or onnx")
    export.add_argument("--to", type=Path, metavar="FILE", help="the file to write (NAME.FORMAT)")
    return parser


def _shown(text: object) -> str:
    """A class or file name must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def _split(run: SavedRun, flags: argparse.Namespace) -> Split:
    if flags.on and (flags.split or flags.dataset):
        raise invalid_config("--on is for other data: leave out --split and --dataset")
    if flags.encoding:
        run = replace(run, card=run.card.replace(data=run.card.data.replace(encoding=flags.encoding)))
    if flags.on:
        return samples.other_split(run.card, flags.on, flags.data)
    return samples.own_split(run, flags.split or "test", moved_to=flags.dataset, directory=flags.data)


def _score(run: SavedRun, split: Split) -> Scores:
    return score(log_probabilities(load_classifier(run), split.images), split, run.card.class_names)


def _stored_scores(run: SavedRun, flags: argparse.Namespace) -> Scores | None:
    chosen = flags.on or flags.dataset or flags.split
    return None if chosen else read_scores(run.folder, run.result, run.card.class_names)


def _scored_on(flags: argparse.Namespace) -> str:
    return f"images of {_shown(flags.on)}" if flags.on else f"{flags.split or 'test'} images"


def _evaluate(run: SavedRun, flags: argparse.Namespace) -> int:
    scores = _stored_scores(run, flags) or _score(run, _split(run, flags))
    if flags.json:
        confusion = [[*pair, count] for pair, count in sorted(scores.confusion.items())]
        totals = {"images": scores.images, "accuracy": scores.accuracy, "loss": scores.loss}
        totals["macroF1"] = scores.macro_f1
        classes = [vars(each) for each in scores.classes]
        print(json.dumps(totals | {"classes": classes, "confusion": confusion}))
        return 0
    print(
        f"accuracy {scores.accuracy:.2%} ({scores.right} of {scores.images} "
        f"{_scored_on(flags)}), loss {scores.loss:.4f}, macro-F1 {scores.macro_f1:.2%}\n"
    )
    table = [("CLASS", "IMAGES", "RECALL", "PRECISION")] + [
        (_shown(each.name), str(each.images), percent(each.recall), percent(each.precision))
        for each in scores.classes
    ]
    width = max(len(row[0]) for row in table)
    for name, images, recall, precision in table:
        print(f"{name:<{width}}  {images:>7}  {recall:>7}  {precision:>9}")
    return 0


def _predict(run: SavedRun, flags: argparse.Namespace) -> int:
    """A picture that cannot be read is named, and the others are still classified."""
    from mnist_trainer.results.preprocess import fit_picture

    card, classifier, code = run.card, None, 0
    for path in (path for given in flags.images for path in _pictures(given)):
        try:
            fitted = fit_picture(path, card, as_is=flags.as_is)
        except TrainingError as error:
            code = complain(error)
            continue
        classifier = classifier or load_classifier(run)
        logarithms = log_probabilities(classifier, fitted.image[None])[0].tolist()
        chances = dict(zip(card.class_names, map(math.exp, logarithms), strict=True))
        best, *others = sorted(chances, key=chances.__getitem__, reverse=True)
        if flags.json:
            answer = {"image": str(path), "class": best, "probability": chances[best]}
            print(json.dumps(answer | {"probabilities": chances, "preparation": fitted.steps}))
            continue
        next_best = ", ".join(f"{_shown(name)} {chances[name]:.1%}" for name in others[:_RUNNERS_UP])
        done = f" [{', '.join(fitted.steps)}]" if fitted.steps else ""
        print(f"{_shown(path)}: {_shown(best)} ({chances[best]:.1%}; then {next_best}){done}")
    return code


def _pictures(path: Path) -> list[Path]:
    from mnist_trainer.data.formats.image_folders import find_pictures
    from mnist_trainer.data.trees import LocalTree, say_unused

    if not path.is_dir():
        return [path]
    try:
        found = find_pictures(tree := LocalTree(path), sizes := tree.sizes())
    except OSError as error:
        raise invalid_data(
            f"{error.filename} cannot be read ({error.strerror}): check its permissions"
        ) from None
    if not found:
        raise invalid_data(f"{path} holds no pictures: name a picture, or a folder with some")
    say_unused(sizes, found, "not pictures of a known format")
    return [path / name for name in found]


def _require_ours(target: Path, is_ours: Callable[[bytes], bool], flag: str) -> None:
    """For a file whose name the user has not chosen. `is_ours` gets its two ends."""
    with suppress(OSError), target.open("rb") as file:  # writing it says what is wrong
        start = file.read(_ENDS_BYTES)
        file.seek(max(file.tell(), target.stat().st_size - _ENDS_BYTES))
        if not is_ours(start + file.read()):
            raise invalid_config(
                f"{target} exists, and this command did not write it: name a file to write with {flag}"
            )


def _is_export(content: bytes) -> bool:
    """By the keys of its metadata, which safetensors has first and ONNX last."""
    return all(key in content for key in (b"format_version", b"class_names", b"centre_crop"))


def _export(run: SavedRun, flags: argparse.Namespace) -> int:
    from mnist_trainer.results.export import export_model

    named = flags.to and flags.to.suffix.removeprefix(".").lower()
    if (kind := flags.format or (named if named and not flags.to.is_dir() else "onnx")) not in _EXPORTS:
        raise invalid_config(f"{flags.to} names no format: end it in .onnx or .safetensors")
    target: Path = flags.to or Path(f"{run.name}.{kind}")
    if target.is_dir():
        target /= f"{run.name}.{kind}"
    if target.name in (*MODEL_FILES, RESULT_FILE, MANIFEST_FILE) and target.exists():
        raise invalid_config(f"{target} is a file of a run: choose another --to")
    if target != flags.to:
        _require_ours(target, _is_export, "--to")
    files = export_model(load_classifier(run), run.card, kind, target)
    print(f"the model is in {' and '.join(map(_shown, files))}{': keep them together' if files[1:] else ''}")
    return 0


def _report(run: SavedRun, flags: argparse.Namespace) -> int:
    from mnist_trainer.results.report import render_report

    scores, unscored = _stored_scores(run, flags), None
    try:
        split = None if scores else _split(run, flags)
    except TrainingError as error:
        if flags.on or flags.dataset or flags.split:
            raise
        # The curves of a fetched run are worth having even where its data is not.
        split, unscored = None, for_saved_run(error.message)
        print(f"warning: the report has no confusion matrix, as {unscored}", file=sys.stderr)
    if split is not None:
        scores = _score(run, split)
        scores = replace(scores, mistakes=illustrated(scores.mistakes, split))
    return _write_report(
        render_report(run, scores, scored_on=_scored_on(flags), unscored=unscored), run.folder, flags
    )


def _report_of_script(folder: Folder, result: Result, flags: argparse.Namespace) -> int:
    from mnist_trainer.results.report import render_script_report

    for name in filter(vars(flags).get, ("split", "dataset", "on", "encoding")):
        raise invalid_config(f"{flags.run} is a script's run, which has no images to score: remove --{name}")
    return _write_report(render_script_report(folder, result), folder, flags)


def _write_report(page: str, folder: Folder, flags: argparse.Namespace) -> int:
    target = flags.output or Path("." if "://" in folder.location else folder.location, REPORT_FILE)
    if not flags.output:
        _require_ours(target, is_report, "--output")
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise TrainingError(
            Reason.STORAGE_FAILED, f"{target} cannot be written ({error.strerror}): choose another --output"
        ) from None
    print(f"the report is in {target}")
    return 0
