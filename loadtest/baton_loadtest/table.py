"""Rows of a JSONL or CSV file, as people and spreadsheets save them, and the values in them."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton_loadtest.files import read_text

MAX_COUNT = 100_000_000
HEADER_LINES = 50  # titles and notes may come before a header


@lru_cache(maxsize=256)
def plain(name: str) -> str:
    """A column's or a key's name, without its letter case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(slots=True)
class Row:
    path: Path
    line: int
    fields: dict[str, Any]  # by plain name
    decimal_comma: bool = False

    def fault(self, cause: str) -> SetupError:
        return SetupError(f"{self.path}, line {self.line}: {cause}.")

    def find(self, names: Collection[str]) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

    def get(self, name: str) -> Any:
        value = self.fields.get(plain(name))
        return None if value == "" else value

    def need(self, names: Collection[str]) -> str:
        if name := self.find(names):
            return name
        raise self.fault(f"it has no value for {' or '.join(names)}")

    def count(self, name: str) -> int:
        value = self.get(name)
        if type(value) is not int:
            text = str(value).strip()
            marks = " '\u2019\u00a0\u202f" + ("" if self.decimal_comma else ",")
            if re.fullmatch(rf"\d{{1,3}}([{marks}]\d{{3}})+(\.00?)?", text):
                text = re.sub(f"[{marks}]", "", text)
            elif "e" in text.lower() and (number := self.number(name)) and number.is_integer():
                text = f"{number:.0f}"
            if not (digits := re.fullmatch(r"\+?(\d{1,18})([.,]00?)?", text)):
                raise self.fault(f"{name} is {value!r}: write a whole number, in digits only")
            value = int(digits[1])
        if not 0 <= value <= MAX_COUNT:
            raise self.fault(f"{name} is {value}, outside 0 to {MAX_COUNT}")
        return value

    def number(self, name: str) -> float | None:
        """None if it is not written as a number."""
        text = str(self.get(name)).strip()
        text = text.replace(",", ".") if self.decimal_comma else text
        return (
            float(text) if re.fullmatch(r"[-+]?\d{1,18}(\.\d*)?([eE][-+]?\d\d?)?", text) else None
        )


def read_rows(path: Path, columns: Collection[str]) -> list[Row]:
    """A CSV file's header is the first line that names one of `columns`."""
    lines = read_text(path).split("\n")
    first = next((line.strip() for line in lines if not _is_blank(line)), "")
    is_json = first.startswith(("{", "[")) or path.suffix.lower() in (".jsonl", ".json")
    rows = list(_json_rows(path, lines) if is_json else _csv_rows(path, lines, columns))
    if not rows:
        raise SetupError(f"{path} has no requests.")
    return rows


def read_times(rows: list[Row], name: str) -> list[float]:
    """Seconds after the first row, from dates with times in any usual spelling."""
    readings = []
    for day_first in (False, True):
        times = [_date(row, name, day_first) for row in rows]
        readings.append([(time - times[0]).total_seconds() for time in times])
    for row, one, other in zip(rows, *readings, strict=True):
        if one != other:
            raise row.fault(
                f"{row.get(name)!r} may have its day or its month first: use YYYY-MM-DD"
            )
    return readings[0]


def _date(row: Row, name: str, day_first: bool) -> datetime:
    text = str(row.fields.get(plain(name), "")).strip()
    advice = f"{name} is {text!r}: write a date and a time with seconds, as 2023-11-16 18:15:46.68"
    if not re.search(r"\d:\d\d:\d\d|T\d{6}", text):
        raise row.fault(advice)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        try:
            time = parser.parse(text, dayfirst=day_first and not text[:4].isdigit())
        except (ValueError, OverflowError):
            raise row.fault(advice) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _is_blank(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//"))


def _json_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    """One object after another, on however many lines, and perhaps inside one array."""
    text = "\n".join("" if _is_blank(line) else line for line in lines)
    decode, between = json.JSONDecoder().raw_decode, re.compile(r"[\s,\[\]\ufeff]*")
    line, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise Row(path, line, {}).fault(f"this is not JSON ({error})") from None
        if not isinstance(value, dict):
            raise Row(path, line, {}).fault("this is not a JSON object")
        yield Row(path, line, {plain(name): item for name, item in value.items()})


def _csv_rows(path: Path, lines: list[str], columns: Collection[str]) -> Iterator[Row]:
    start, delimiter, header = _find_header(path, lines, columns)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            fields = dict(zip(header, cells, strict=False))
            row = Row(path, start + reader.line_num, fields, decimal_comma=delimiter == ";")
            if not any(cells) or cells[0].startswith("#"):
                continue
            if all(plain(cell) == name for name, cell in fields.items()):
                continue  # the header again, where two files were joined
            if any(cells[len(header) :]):
                raise row.fault(f"it has {len(cells)} fields, and the header has {len(header)}")
            yield row
    except csv.Error as error:
        raise Row(path, start + reader.line_num, {}).fault(str(error)) from None


def _find_header(
    path: Path, lines: list[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    wanted = set(map(plain, columns))
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in ",;\t|":
            header = [plain(cell) for cell in line.split(delimiter)]
            if found := wanted.intersection(header):
                if twice := [name for name in header if name in found and header.count(name) > 1]:
                    raise Row(path, number, {}).fault(f"two columns are named {twice[0]}")
                return number, delimiter, header
    raise Row(path, 1, {}).fault(f"this is neither JSON nor a header with {' or '.join(columns)}")
