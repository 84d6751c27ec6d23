"""Whether the script uses torch.compile, and how our hooks stay out of its sight. It imports no torch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def has_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def never_compiled(function: _Function) -> _Function:
    """Has torch.compile leave this function's own frame alone, with no wrapper and no import."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
        )
    else:
        frames.skip_code(function.__code__)
    return function
