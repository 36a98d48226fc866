"""Formatting users' text so that a terminal or a spreadsheet does not interpret it."""

import re
from collections.abc import Sequence

# Control characters, line separators, and the marks that change the direction of text.
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: object) -> str:
    """Return `text` with each control character replaced by its escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def round_float[T](value: T) -> T | float:
    """Return a float rounded to 6 decimals, and any other value unchanged."""
    return round(value, 6) if isinstance(value, float) else value


def format_csv_cell(value: object) -> object:
    """Return `value` for a CSV writer. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if not isinstance(value, str):
        return round_float(value)
    text = escape_controls(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    """Return the first `max_count` names, quoted, and the number of the others."""
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + remainder
