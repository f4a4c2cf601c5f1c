"""`--scenarios FILE`: YAML, JSON, or a table as a spreadsheet saves it."""

import csv
import io
import json
import math
import os
import re
import unicodedata
from typing import Any

from policyserve.errors import InputError
from policyserve.storage.yaml_file import parse_json, parse_settings, read_bytes

Config = dict[str, Any]

_NAME_KEYS = ("name", "scenario")
_TABLES, _WORKBOOKS = (".csv", ".tsv"), (".xlsx", ".xls", ".ods", ".numbers")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FORMATTED_NUMBER = re.compile(r"[-+(\s$€£¥]*\d[\d\s.,'’]*([eE][-+]?\d+)?[-)\s%$€£¥]*")  # noqa: RUF001
_SPREADSHEET_FAULT = re.compile(r"#[A-Z/0]+[!?]|#N/A|#{3,}|=.+")
_SUMS = ("total", "totals", "grand total", "subtotal", "sum")


def read_scenarios(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What each scenario lays over the env's config, by its name."""
    name = os.fspath(path).lower()
    if name.endswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV UTF-8.")
    content = read_bytes(path)
    rows = _of_table(content, path) if name.endswith(_TABLES) else _of_document(content, path)
    scenarios: dict[str, Any] = {}
    for where, scenario, config in rows:
        if scenario in (None, ""):
            raise InputError(f"{where}: the scenario's name is empty.")
        if type(scenario) not in (str, int):
            raise InputError(f"{where}: put the name {scenario!s:.80} in quotes.")
        if str(scenario) in scenarios:
            raise InputError(f"{where}: the name {scenario!r:.80} is repeated.")
        scenarios[str(scenario)] = {} if config is None else config
    if not scenarios:
        raise InputError(f"{path} has no scenarios.")
    return scenarios


def _of_document(content: bytes, path: str | os.PathLike[str]) -> list[tuple[str, Any, Any]]:
    found = parse_settings(content, path)
    if isinstance(found, dict | None):
        return [(str(path), name, config) for name, config in (found or {}).items()]
    if not (isinstance(found, list) and all(isinstance(row, dict) for row in found)):
        raise InputError(
            f"{path}: expected configs by name, or a list of configs that each have a name. A "
            "table's file must end in .csv."
        )
    rows = []
    for place, row in enumerate(found, 1):
        if (key := next((key for key in row if key in _NAME_KEYS), None)) is None:
            raise InputError(f"{path}, item {place}: it has no key called name.")
        config = {other: value for other, value in row.items() if other != key}
        rows.append((f"{path}, item {place}", row[key], config))
    return rows


def _of_table(content: bytes, path: str | os.PathLike[str]) -> list[tuple[str, Any, Any]]:
    delimiter, ((_, header), *body) = _from_header_on(content, path)
    named = next(place for place, it in enumerate(header) if it.lower() in _NAME_KEYS)
    keys = [key for key in header if key]
    for place, key in enumerate(keys):
        if any(f"{key}.".startswith(f"{it}.") for it in keys[:place] + keys[place + 1 :]):
            raise InputError(f"{path}: more than one column sets {key!r:.80}.")
    rows: list[tuple[str, Any, Any]] = []
    first_of_kind: dict[tuple[str, bool], str] = {}
    for line, cells in body:
        where = f"{path}, line {line}"
        if cells == header:
            continue
        if len(cells) < len(header) and any(header[len(cells) :]):
            raise InputError(
                f"{where}: expected {len(header)} cells, received {len(cells)}. Remove the line if "
                "it is a note."
            )
        config: Config = {}
        for place, cell in enumerate(cells):
            if not cell or place == named:
                continue
            if not (key := header[place] if place < len(header) else ""):
                raise InputError(f"{where}: {cell!r:.80} is in a column that has no heading.")
            value = _value(cell, delimiter, f"{where}, column {key}")
            if value is not None and not cell.startswith('"'):
                first_of_kind.setdefault((key, value == cell), f"{cell!r:.80} in line {line}")
            if (key, True) in first_of_kind and (key, False) in first_of_kind:
                raise InputError(
                    f"{path}, column {key}: {first_of_kind[key, True]} is text, but "
                    f"{first_of_kind[key, False]} is not. Leave a cell empty to keep the env's "
                    'value. If text is meant, write it as JSON does, "like this".'
                )
            _put(config, key.split("."), value)
        if cells[named].lower().rstrip(":") in _SUMS:
            raise InputError(f"{where}: {cells[named]!r} looks like a sum. Remove or rename it.")
        rows.append((where, cells[named], config))
    return rows


def _from_header_on(
    content: bytes, path: str | os.PathLike[str]
) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and each row that is not empty with its line. A title above is left out."""
    try:
        text = unicodedata.normalize("NFC", content.decode(json.detect_encoding(content)))
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8. Save it as CSV UTF-8.") from None
    for delimiter in ",;\t":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None
        rows = [(line, cells) for line, cells in rows if any(cells)]
        for place, (_, cells) in enumerate(rows):
            if sum(map(bool, cells)) > 1 and any(it.lower() in _NAME_KEYS for it in cells):
                return delimiter, rows[place:]
    raise InputError(
        f"{path}: expected a row of headings, with a column called name and one for each key of "
        "the env's config, and commas, semicolons or tabs between them."
    )


def _value(cell: str, delimiter: str, where: str) -> Any:
    if cell.lower() in ("true", "false", "null"):
        return json.loads(cell.lower())
    if cell[0] in '[{"':
        try:
            return parse_json(cell)
        except InputError as error:
            raise InputError(f"{where}: {cell!r:.80} is not valid JSON ({error}).") from None
    number = cell.replace("\N{MINUS SIGN}", "-")
    if _MAY_BE_THOUSANDS.fullmatch(number) and ("," in number or delimiter == ";"):
        raise InputError(
            f"{where}: {cell!r} may have a decimal mark or a thousands separator. Leave out the "
            "separator, or add a 0 to the decimals."
        )
    if delimiter != ",":  # as a spreadsheet saves where the comma is the decimal mark
        number = number.replace(",", ".")
    if _NUMBER.fullmatch(number) and math.isfinite(float(number)):
        return int(number) if number.lstrip("+-").isdigit() else float(number)
    if _FORMATTED_NUMBER.fullmatch(number) or _SPREADSHEET_FAULT.fullmatch(cell):
        raise InputError(
            f"{where}: expected a plain number such as -1234.5, received {cell!r:.80}. If text is "
            'meant, write it as JSON does, "like this".'
        )
    return cell


def _put(config: Config, path: list[str], value: Any) -> None:
    for key in path[:-1]:
        config = config.setdefault(key, {})
    config[path[-1]] = value
