"""Amounts of resources."""

import math


def quantity(text: str) -> float:
    """The number that Kubernetes writes as 8, 1k or 5Gi."""
    number = text.rstrip("kKMGTPi")
    unit = text.removeprefix(number).upper()
    base = 1024 if unit.endswith("I") else 1000
    return float(number) * math.pow(base, " KMGTP".index(unit[:1] or " "))
