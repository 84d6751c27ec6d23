"""Whether the script uses torch.compile, found out without importing torch."""

import sys


def has_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))
