"""The Python files of a recipe, as a ConfigMap with a key for each, and the model that they define."""

import ast
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from typing import Self

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_client.kube.connection import Connection
from mnist_client.project.config_map import code_config_map, store_config_map

_CONFIG_MAP_BYTES = 1024 * 1024
# The files come first on the trainer's path.
_TAKEN = sys.stdlib_module_names | {"deepspeed", "numpy", "pydantic", "torch", "torchvision", "tqdm"}


@dataclass(frozen=True)
class Code:
    files: dict[str, str]

    @classmethod
    def read(cls, paths: Sequence[Path]) -> Self:
        files = {path.name: _source(path) for path in paths}
        if len(files) < len(set(paths)):
            raise MnistError(
                "two --code files have the same name, and share one folder in the pod: rename one"
            )
        if sum(len(text.encode()) for text in files.values()) > _CONFIG_MAP_BYTES:
            raise MnistError("--code is over the 1 MiB that a ConfigMap holds: pass their folder instead")
        return cls(files)

    @classmethod
    def of_modules(cls, entries: Mapping[str, Path]) -> Self:
        """The Python files of a project folder by their dotted names, to look for the model in."""
        files = {}
        for name, path in entries.items():
            parts = name.removesuffix(".py").removesuffix("/__init__").split("/")
            if name.endswith(".py") and all(part.isidentifier() for part in parts):
                with suppress(MnistError):  # if the model needs it, the trainer says what is wrong with it
                    files[f"{'.'.join(parts)}.py"] = _parsed(path)
        return cls(files)

    @property
    def name(self) -> str:
        return str(self.config_map(None)["metadata"]["name"])

    @property
    def reference(self) -> Json:
        """As a spec names it."""
        return {"configMapName": self.name}

    def config_map(self, namespace: str | None) -> Json:
        digest = hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()
        return code_config_map(digest, {"data": self.files}, namespace)

    def store(self, cluster: Connection) -> None:
        store_config_map(cluster, self.config_map(None))

    def model(self, stated: str | None, *, needed: bool = True) -> str | None:
        """The stated model if it can work, else the files' only factory."""
        factories = [
            f"{file.removesuffix('.py')}:{node.name}"
            for file, text in self.files.items()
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
        if (text := self.files.get(f"{module}.py")) is not None and name and not _may_define(text, name):
            raise MnistError(f"{module}.py does not define {name}: pass --model {choices}")
        return stated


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
        functions = [
            each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"
        ]
    else:
        functions = [node]
    for function in functions:
        names = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)}
        return "num_classes" in names and ("input_shape" in names or function.args.kwarg is not None)
    return False


def _may_define(text: str, name: str) -> bool:
    for node in ast.walk(ast.parse(text)):
        if {name, "*", "__getattr__"} & {getattr(node, field, None) for field in ("name", "asname", "id")}:
            return True
    return False
