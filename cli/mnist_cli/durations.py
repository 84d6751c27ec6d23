"""A length of time on the command line."""

import re

import click

_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"\d+(?:\.\d+)?"


def seconds(text: str | float) -> float:
    """As kubectl writes it (90s, 5m, 1h30m), or as a number of seconds."""
    if re.fullmatch(rf"({_NUMBER}[hms])+|{_NUMBER}", str(text)):
        parts = re.findall(rf"({_NUMBER})([hms]?)", str(text))
        total = sum(float(number) * _UNITS[unit] for number, unit in parts)
        if 0 < total <= 30 * 24 * 3600:
            return total
    raise click.BadParameter(f"{text!r} is not a duration like 30s or 5m, above 0 and up to 720h.")
