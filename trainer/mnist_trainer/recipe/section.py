"""Reads one mapping of a DeepSpeed config, so that no key of it can go unnoticed."""

import math
from collections.abc import Iterable
from typing import Any

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json


class Section:
    """Each getter consumes its key. An absent key and "auto" give None."""

    def __init__(self, values: Any, path: str) -> None:
        self.path = path
        self._within: list[Section] = []
        if not isinstance(values, dict):
            raise invalid_config(f"{path} is {values!r}, but should be a mapping")
        self._unread: Json = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def refusal(self, key: str, why: str) -> TrainingError:
        return invalid_config(f"{self.path}.{key} {why}")

    def take(self, key: str) -> Any:
        value = self._unread.pop(key, None)
        return None if isinstance(value, str) and value.lower() == "auto" else value

    def section(self, key: str) -> "Section":
        self._within.append(Section(self._unread.pop(key, {}), f"{self.path}.{key}"))
        return self._within[-1]

    def pass_over(self, keys: Iterable[str]) -> list[str]:
        """Returns the paths of those that ask for something."""
        return [f"{self.path}.{key}" for key in keys if not _is_off(self._unread.pop(key, False))]

    def number(self, key: str, *, below: float = math.inf) -> float | None:
        value = self.take(key)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < below):
            bounds = "0 or more" if below == math.inf else f"from 0 to below {below}"
            raise self.refusal(key, f'is {value!r}, but should be "auto" or a number, {bounds}')
        return None if value is None else float(value)

    def count(self, key: str, *, least: int = 1, most: float = math.inf) -> int | None:
        value = self.take(key)
        if value is not None and (type(value) not in (int, float) or value % 1 or not least <= value <= most):
            bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise self.refusal(key, f'is {value!r}, but should be "auto" or a whole number, {bounds}')
        return None if value is None else int(value)

    def switch(self, key: str) -> bool | None:
        value = self.take(key)
        if value is not None and not isinstance(value, bool):
            raise self.refusal(key, f'is {value!r}, but should be true, false or "auto"')
        return value

    def choice(self, key: str, options: Iterable[str]) -> str | None:
        """One of `options`, in any letter case."""
        value, spelling = self.take(key), {option.lower(): option for option in options}
        if value is not None and str(value).lower() not in spelling:
            raise self.refusal(
                key, f"is {value!r}, which is not supported: use {', '.join(spelling.values())}"
            )
        return None if value is None else spelling[value.lower()]

    def left_over(self) -> list[str]:
        """The paths of the keys that no getter has asked for, here and in the sections within."""
        within = [path for section in self._within for path in section.left_over()]
        return within + self.pass_over(list(self._unread))


def _is_off(value: Any) -> bool:
    off = isinstance(value, dict) and (value.get("enabled") is False or value.get("device") == "none")
    return off or value is False or value == {}
