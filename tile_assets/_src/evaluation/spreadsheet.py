"""CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.text import decode_text

_HEADER_WITHIN = 30
_NUMBER = r"^[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?$"


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str


def plain_name(name: str) -> str:
    """Normalize a column's name, so that `File ID`, `file_id` and `fileId` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


def read_sheet(path: StoragePath, forms: Sequence[Sequence[str]]) -> Sheet | None:
    """Return the rows under the first header that has all the names of one of the forms."""
    content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        raise TileAssetsError(f"{path} is a workbook or a zip archive. Save it as CSV.")
    text = decode_text(content).rstrip("\x1a")
    # One cell of a submission lists every config of a graph. The limit is global.
    limit = csv.field_size_limit(2**31 - 1)
    try:
        return _find_table(list(io.StringIO(text, None)), forms)
    finally:
        csv.field_size_limit(limit)


def _find_table(lines: list[str], forms: Sequence[Sequence[str]]) -> Sheet | None:
    first_lines = enumerate(lines[:_HEADER_WITHIN], 1)
    for (number, line), delimiter in product(first_lines, ",;\t|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        header = [plain_name(cell) for cell in cells]
        if any(set(map(plain_name, form)) <= set(header) for form in forms):
            # Spaces before a quote are padding. Other spaces may be part of an id.
            is_padded = re.search(f'[{delimiter}] +"', "".join(lines[number - 1 : number + 1]))
            reader = csv.reader(
                lines[number:], delimiter=delimiter, skipinitialspace=bool(is_padded)
            )
            sheet = Sheet(header, [], [], delimiter)
            for row in _rows(reader, header):
                sheet.rows.append(row)
                sheet.lines.append(number + reader.line_num)
            return sheet
    return None


def _rows(reader: Iterator[list[str]], header: list[str]) -> Iterator[list[str]]:
    first = next(index for index, name in enumerate(header) if name)
    for row in reader:
        row += [""] * (len(header) - len(row))
        is_comment = row[0].lstrip().startswith("#") and not row[-1].strip()
        # Files that were joined end to end repeat their header.
        is_header = not row[-1][-1:].isdigit() and plain_name(row[first]) == header[first]
        if "".join(row).strip() and not (is_comment or is_header):
            yield row


def numbers(texts: pl.Series, delimiter: str) -> pl.Series:
    """Parse floats, with null for other text. The whole column decides what a comma means.

    Raises ValueError with a text that could be read two ways.
    """
    texts = texts.str.replace_all("\u2212", "-").str.replace(r"^\((.*)\)$", "-$1")
    texts = texts.str.replace_all(r"(\d)[\s'\u2019](\d{3})", "$1$2").str.strip_prefix("'")
    if (has_comma := texts.str.contains(",")).any():
        marked = texts.filter(texts.str.contains("[.,]"))
        groups, marks_decimals = (
            marked.str.contains(_NUMBER.format(group=group, decimal=decimal)).all()
            for group, decimal in (",.", ".,")
        )
        # Semicolons come with decimal commas, and if every value has one, both readings rank alike.
        if groups and marks_decimals and not (delimiter == ";" and has_comma.all()):
            raise ValueError(texts.filter(has_comma)[0])
        if marks_decimals:
            texts = texts.str.replace_all(".", "", literal=True).str.replace(",", ".")
        elif groups:
            texts = texts.str.replace_all(",", "")
    return texts.cast(pl.Float64, strict=False)
