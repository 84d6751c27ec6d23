"""The random generators of torch, `random` and numpy, as one kind of thing."""

import ctypes
import random
import sys
from typing import Any

import torch


def is_generator(value: object) -> bool:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState, numpy.BitGenerator)
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def get_state(generator: Any) -> Any:
    """As plain values, so that it can be pickled at once."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def set_seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed)
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state


def global_generators() -> dict[str, Any]:
    """Those that code draws from when it names none. A script may use any GPU without making it current."""
    found: dict[str, Any] = {"torch": torch.default_generator, "random": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.mtrand._rand
    return found | {f"cuda:{at}": each for at, each in enumerate(torch.cuda.default_generators)}
