"""Tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns are text, and the rest numbers."""
    if not rows:
        return
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in (header, *rows):
        left, right = map(str.ljust, row[:names], widths), map(str.rjust, row, widths)
        print("  ".join([*left, *list(right)[names:]]).rstrip())


def print_rows(cells: Iterable[Mapping[str, str]]) -> None:
    """Each row has its cells by heading. A column with nothing in it is left out."""
    if rows := list(cells):
        header = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        print_table(header, [[row[h] for h in header] for row in rows], 1 + ("" in header))
