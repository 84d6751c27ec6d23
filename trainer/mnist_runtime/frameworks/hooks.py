"""Puts an adapter's code around a framework's functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Hook = TypeVar("_Hook", bound=Callable[..., Any])


def around(owner: Any, name: str) -> Callable[[_Hook], _Hook]:
    """A decorator. The hook is called in place of `owner.name`, and gets that as its first argument."""
    original = getattr(owner, name)

    def install(hook: _Hook) -> _Hook:
        def method(*arguments: Any, **options: Any) -> Any:
            return hook(original, *arguments, **options)

        # A partial is quicker, but would not become a method.
        hooked = method if isinstance(owner, type) else functools.partial(hook, original)
        setattr(owner, name, functools.update_wrapper(hooked, original))
        return hook

    return install
