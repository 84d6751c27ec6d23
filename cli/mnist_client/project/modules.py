"""The Python files of a recipe, and the model that they define."""

import ast
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from mnist_api.errors import MnistError

_CONFIG_MAP_BYTES = 1024 * 1024
# The files come first on the trainer's path.
_TAKEN = sys.stdlib_module_names | {"deepspeed", "numpy", "pydantic", "torch", "torchvision", "tqdm"}


def module_texts(paths: Sequence[Path]) -> dict[str, str]:
    """The text of each file by its name. Refuses what the trainer could not import from a ConfigMap."""
    texts = {path.name: _source(path) for path in paths}
    if sum(len(text.encode()) for text in texts.values()) > _CONFIG_MAP_BYTES:
        raise MnistError("--code is over the 1 MiB that a ConfigMap holds: pass their folder instead")
    return texts


def choose_model(entries: Mapping[str, Path], stated: str | None, *, needed: bool = True) -> str | None:
    """The stated model if it can work, else the only factory in a project's files."""
    modules = _modules(entries)
    factories = [
        f"{module}:{node.name}"
        for module, text in modules.items()
        for node in ast.parse(text).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and _is_factory(node)
    ]
    if stated is None and len(factories) == 1:
        return factories[0]
    choices = " or ".join(factories) or "MODULE:FACTORY, which is called with num_classes and input_shape"
    if stated is None and (factories or needed):
        fix = f"pass --model {choices}" + ("" if factories else ", or end with -- and a script's command")
        raise MnistError(f"--code holds {len(factories) or 'no'} model factories: {fix}")
    module, _, name = (stated or "").partition(":")
    if module in modules and name and not _may_define(modules[module], name):
        raise MnistError(f"{module}.py does not define {name}: pass --model {choices}")
    return stated


def _modules(entries: Mapping[str, Path]) -> dict[str, str]:
    """The text of each Python file, by its dotted name."""
    modules = {}
    for name, path in entries.items():
        parts = name.removesuffix(".py").removesuffix("/__init__").split("/")
        if name.endswith(".py") and all(part.isidentifier() for part in parts):
            with suppress(MnistError):  # if the model needs it, the trainer says what is wrong with it
                modules[".".join(parts)] = _parsed(path)
    return modules


def _source(path: Path) -> str:
    if path.suffix != ".py" or not (path.stem.isidentifier() and path.stem.isascii()):
        raise MnistError(f"{path} cannot be imported by that name: give it one like my_model.py")
    if path.stem in _TAKEN:
        raise MnistError(f"{path} would hide the module {path.stem} from the trainer: rename it")
    return _parsed(path)


def _parsed(path: Path) -> str:
    try:
        text = decode_source(path.read_bytes())
        ast.parse(text)
    except OSError as error:
        raise MnistError(f"{path} cannot be read ({error.strerror}): check the path") from None
    except SyntaxError as error:
        raise MnistError(
            f"{path}:{error.lineno or 1} is not valid Python ({error.msg}): correct it"
        ) from None
    except ValueError:
        raise MnistError(f"{path} is not text in UTF-8: save it in that encoding") from None
    return text


def _is_factory(node: ast.FunctionDef | ast.ClassDef) -> bool:
    if node.name.startswith("_"):
        return False
    if isinstance(node, ast.ClassDef):
        methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
        return any(_takes_model_arguments(each) for each in methods if each.name == "__init__")
    return _takes_model_arguments(node)


def _takes_model_arguments(function: ast.FunctionDef) -> bool:
    names = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)}
    return "num_classes" in names and ("input_shape" in names or function.args.kwarg is not None)


def _may_define(text: str, name: str) -> bool:
    nodes = ast.walk(ast.parse(text))
    names = {getattr(node, field, None) for node in nodes for field in ("name", "asname", "id")}
    return not names.isdisjoint({name, "*", "__getattr__"})
