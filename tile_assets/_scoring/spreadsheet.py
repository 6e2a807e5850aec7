"""CSV files as people and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tile_assets._errors import TileAssetsError

_HEADER_WITHIN = 30
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(\{}\d{{3}})+$"


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str


def plain_name(name: str) -> str:
    """`File ID`, `file_id` and `fileId` are one name."""
    return re.sub(r"[\W_]", "", name.lower())


def read_sheet(path: Path, forms: Sequence[Sequence[str]]) -> Sheet | None:
    """The rows under the first header that has all the names of one form, if there is one."""
    text = _decoded(path)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    first_lines = [
        line for _, line in zip(range(_HEADER_WITHIN), io.StringIO(text, None), strict=False)
    ]
    for skipped, line in enumerate(first_lines):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [plain_name(cell) for cell in cells]
            if any(set(map(plain_name, form)) <= set(header) for form in forms):
                numbered = list(_rows(path, text, delimiter, skipped + 1, header))
                return Sheet(
                    header, [row for _, row in numbered], [at for at, _ in numbered], delimiter
                )
    return None


def _decoded(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        raise TileAssetsError(f"{path} is a workbook or a zip archive. Save it as CSV.")
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding).rstrip("\x1a")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _rows(
    path: Path, text: str, delimiter: str, skipped: int, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    stream = io.StringIO(text, None)
    for _ in range(skipped):
        stream.readline()
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    first = next(index for index, name in enumerate(header) if name)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            cells += [""] * (len(header) - len(cells))
            # Files that were joined end to end repeat their header.
            repeated = not cells[-1][-1:].isdigit() and plain_name(cells[first]) == header[first]
            if any(cells) and not repeated and not (cells[0].startswith("#") and not cells[-1]):
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise TileAssetsError(
            f"{path}, line {skipped + reader.line_num}: {error}. Save it as CSV again."
        ) from None


def numbers(texts: pl.Series, delimiter: str) -> pl.Series:
    """Floats, or null where a text is not a number. The whole column decides what a comma means.

    Raises ValueError with the text that could be read two ways.
    """
    texts = texts.str.replace_all("\u2212", "-").str.replace(r"^\((.*)\)$", "-$1")
    texts = texts.str.replace_all(r"(\d)[\s'\u2019](\d{3})", "$1$2").str.strip_prefix("'")
    with_comma, with_dot = (texts.filter(texts.str.contains(mark, literal=True)) for mark in ",.")
    if len(with_comma):
        commas_group = (
            with_comma.str.replace(r"\.\d*$", "").str.contains(_GROUPED.format(",")).all()
        )
        dots_group = with_dot.str.replace(r",\d*$", "").str.contains(_GROUPED.format(".")).all()
        # Small whole numbers would be the only other values of a column with grouped digits.
        if commas_group and dots_group and delimiter != ";" and len(with_comma) == len(texts):
            raise ValueError(with_comma[0])
        if dots_group and (
            not commas_group or (delimiter == ";" and len(with_comma) == len(texts))
        ):
            texts = texts.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
        elif commas_group:
            texts = texts.str.replace_all(",", "", literal=True)
    return texts.cast(pl.Float64, strict=False)
