"""The savers of libraries: those that write one file without Python's `open`, and DeepSpeed's of many."""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mnist_runtime import session as sessions
from mnist_runtime.divergence import UNSEEN
from mnist_runtime.files.journal import LARGE_BYTES, STAGING_SUFFIX, is_shared
from mnist_runtime.files.scope import scope, sync, writable_file
from mnist_runtime.files.writing import Protected, Write
from mnist_runtime.frameworks.hooks import around
from mnist_runtime.timing import SAVING

_groups = itertools.count(1)


def protect_torch(torch: Any) -> None:
    torch.save = torch.serialization.save = _protected(torch.serialization.save, "f", _whole)
    torch.jit._builtins._register_builtin(torch.save, "aten::save")  # TorchScript knows it by its id


def protect_safetensors(safetensors: Any) -> None:
    # From 0.8 on it renames by itself, and so replaces a link. But a kill would leave its temporary file.
    renames = tuple(map(int, safetensors.__version__.split(".")[:2])) >= (0, 8)
    whole = functools.partial(_whole, follows_links=not renames)
    safetensors.serialize_file = _protected(safetensors.serialize_file, "filename", whole)


def protect_deepspeed(engine: Any) -> None:
    save = engine.DeepSpeedEngine.save_checkpoint

    @functools.wraps(save)
    def save_checkpoint(*arguments: Any, **options: Any) -> Any:
        with _as_a_save(UNSEEN), together():
            return save(*arguments, **options)

    engine.DeepSpeedEngine.save_checkpoint = save_checkpoint


def watch_distributed_saves(saver: Any) -> None:
    """`saver` is the module of torch.distributed.checkpoint.save."""

    def watched(save: Callable[..., Any], state_dict: Any, *arguments: Any, **options: Any) -> Any:
        with _as_a_save(state_dict):
            return save(state_dict, *arguments, **options)

    for name in ("save", "async_save"):
        around(saver, name)(watched)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """For a save that every rank makes, and that ends with a barrier. It counts once any rank is through."""
    here = scope()
    here.group, here.names_in_group = next(_groups), set()
    here.journal.begin_group(here.group)
    plain_mkdir, plain_replace = os.mkdir, os.replace

    def mkdir(path: Any, *arguments: Any, **options: Any) -> None:
        if here.group and not options and not (folder := Path(os.fsdecode(path)).resolve()).exists():
            _begin(folder)
        plain_mkdir(path, *arguments, **options)

    def replace(src: Any, dst: Any, **options: Any) -> None:
        if here.group and not options and here.name_of(writable_file(src)) in here.names_in_group:
            _begin(_beside(dst))
        plain_replace(src, dst, **options)

    os.mkdir, os.replace = mkdir, replace
    try:
        yield
        with here.fenced():
            here.journal.end_group(here.group)
        for name in here.names_in_group:
            here.journal.end(name)
    finally:
        os.mkdir, os.replace, here.group = plain_mkdir, plain_replace, 0


def _begin(path: Path) -> None:
    if name := scope().name_of(path):
        scope().begin(name)


def _protected(
    save: Callable[..., Any], keyword: str, whole: Callable[[Any], contextlib.AbstractContextManager[Any]]
) -> Callable[..., Any]:
    """`save` takes its file as the second argument, or by `keyword`."""

    @functools.wraps(save)
    def protected(*arguments: Any, **options: Any) -> Any:
        content = arguments[0] if arguments and keyword == "f" else UNSEEN  # safetensors has bytes by now
        if len(arguments) > 1:
            with _as_a_save(content, arguments[1]), whole(arguments[1]) as file:
                return save(arguments[0], file, *arguments[2:], **options)
        if keyword in options:
            with _as_a_save(content, options[keyword]), whole(options[keyword]) as file:
                return save(*arguments, **options | {keyword: file})
        return save(*arguments, **options)

    return protected


def _as_a_save(content: Any, file: Any = "") -> contextlib.AbstractContextManager[None]:
    """Times it, and keeps weights that are not finite from being saved. Not for a buffer in memory."""
    if (session := sessions.attached) is None or not isinstance(file, (str, os.PathLike, Protected)):
        return contextlib.nullcontext()
    session.before_own_save(content)
    return session.timer.span(SAVING)


@contextlib.contextmanager
def _whole(file: Any, *, follows_links: bool = True) -> Iterator[Any]:
    """Gives what to write to in place of `file`."""
    path = writable_file(file) if isinstance(file, (str, os.PathLike)) else None
    if path is None:
        try:
            yield file
        except BaseException:
            if isinstance(file, Protected):
                file.write_in_journal.has_failed = True
            raise
        if isinstance(file, Protected) and not file.is_in_with:  # it is flushed, and may never be closed
            file.write_in_journal.end()
    elif follows_links and path.exists() and (not (found := path.stat()).st_size or is_shared(found)):
        yield from _in_place(file, path)  # an empty one is there for whoever holds it open
    else:
        yield from _renamed(file, path if follows_links else _beside(file))


def _in_place(file: Any, path: Path) -> Iterator[Any]:
    write = Write(name) if (name := scope().name_of(path)) else None
    if write and name:
        scope().journal.note_inode(name, path.stat().st_ino)
    try:
        yield file
    except BaseException:
        if write:
            write.has_failed = True
        raise
    finally:
        if write:
            write.end()


def _renamed(file: Any, path: Path) -> Iterator[Any]:
    here, name = scope(), scope().name_of(path)
    is_in_work = path.is_relative_to(here.journal.work)
    if name:
        here.note_save(name)
    with here.fenced() if is_in_work else contextlib.nullcontext(), _staging(path, is_in_work) as folder:
        # Under the same name, after which torch names the archive's folder.
        yield str(new := folder / Path(file).name)
        if existed := path.exists():
            with contextlib.suppress(OSError):  # some network mounts have no modes
                shutil.copymode(path, new)
        if (here.syncs or not is_in_work) and (existed or new.stat().st_size > LARGE_BYTES):
            sync(new)
        if name and here.group:
            here.begin(name)
        try:
            new.replace(path)
        except OSError:  # a mount lies between them, or this one cannot rename
            shutil.copyfile(new, path)
        if name and not here.group:
            here.journal.end(name)  # of an earlier write that failed


@contextlib.contextmanager
def _staging(path: Path, is_in_work: bool) -> Iterator[Path]:
    """A folder on the same file system, which the supervisor removes if this process cannot."""
    journal = scope().journal
    if is_in_work:  # where no rank that lists work/ comes upon it
        folder = link = Path(tempfile.mkdtemp(".new", dir=journal.folder))
    else:
        folder = Path(tempfile.mkdtemp(STAGING_SUFFIX, ".", path.parent))
        with contextlib.suppress(OSError):
            (link := journal.file(str(folder), ".new")).symlink_to(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            link.unlink()


def _beside(file: Any) -> Path:
    """Resolved but for its last part."""
    given = Path(os.fsdecode(file))
    return given.parent.resolve() / given.name
