"""Keeping the secrets that a URL may hold out of messages."""

import re

# A URL that went through `Path` has one slash. In a bucket's address, `?` alone is a wildcard.
_USER = re.compile(r"(:/+)[^/\s]*@")
_QUERY = re.compile(r"(?i)((?<!\bs3)(?<!\bgs):/[^\s?#]*[?#]|:/[^\s?]*\?(?=[\w.-]+=))[^\s'\"]+")


def masked(text: str) -> str:
    """The text, less the user, password, query and fragment of each URL in it."""
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***@", text))
