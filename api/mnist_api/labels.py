"""Labels as users type them."""

import re
from collections.abc import Iterable, Mapping

from mnist_api.errors import MnistError

_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_WORD}")
_RULE = "up to 63 letters, digits, -, _ and ., with a letter or digit at each end"
LABEL_HELP = "A label of the run. Repeat it for more."


def parse_labels(text: str, flag: str = "--node-selector") -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(key.strip() and equals and not key.endswith("!") for key, equals, _ in pairs):
        raise MnistError(f"{flag} {text} is not KEY=VALUE[,KEY=VALUE]: write it like pool=gpu")
    return {key.strip(): value.removeprefix("=").strip() for key, _, value in pairs}


def labels_of_flags(texts: Iterable[str]) -> dict[str, str]:
    labels = {key: value for each in texts for key, value in parse_labels(each, "--label").items()}
    return checked_labels(labels)


def checked_labels(labels: Mapping[str, object]) -> dict[str, str]:
    """By the API server's rules, which hold on a laptop too."""
    texts = {key: str(value) for key, value in labels.items()}
    for key, value in texts.items():
        if not _KEY.fullmatch(key):
            raise MnistError(f"{key!r} cannot name a label: use {_RULE}")
        if value and not re.fullmatch(_WORD, value):
            raise MnistError(f"the label {key} cannot be {value!r}: use {_RULE}")
    return texts
