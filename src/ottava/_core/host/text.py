"""Escapes what would let a user's text drive a terminal, and leaves every other character as it is.

`str.isprintable` is too strict for this: it rejects no-break spaces, joiners and characters newer than Python.
"""

import re

# Control codes other than the tab and the new line, and the surrogates that stand for a file name's stray bytes.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_BREAKS_A_LINE = re.compile(r"[\t\n\u2028\u2029\u202d\u202e]")  # The last two force its letters into another order.


def without_control_codes(text: str) -> str:
    """Returns `text` with escapes for its control codes, except tabs and new lines."""
    return _CONTROL_CODES.sub(_escape, text)


def one_line(text: str) -> str:
    """Returns `text` with escapes for its control codes and for whatever would break or reorder a line."""
    return _BREAKS_A_LINE.sub(_escape, without_control_codes(text))


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]
