"""The part of a URL that may be shown or passed on."""

import re


def without_secrets(url: str) -> str:
    """A login, a query or a fragment may grant access, as in a signed URL."""
    return re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", url)
