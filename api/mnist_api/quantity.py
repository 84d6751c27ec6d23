"""Kubernetes' way to write an amount."""

import re

_QUANTITY = re.compile(r"(.*?)([mkKMGTPE]?)(i?)")
_POWERS = {"m": -1, "": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


def quantity(text: str) -> float:
    """The number that Kubernetes writes as 8, 1k or 5Gi. It stores 1.1Gi in thousandths, with an m."""
    match = _QUANTITY.fullmatch(text)
    assert match
    return float(match[1]) * float(1024 if match[3] else 1000) ** _POWERS[match[2]]
