"""Plain-text tables and durations."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    microseconds = seconds * 1e6
    return f"{microseconds:.1f} us" if microseconds < 100 else f"{microseconds:,.0f} us"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. The first column is set left, and the others right."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:]])
