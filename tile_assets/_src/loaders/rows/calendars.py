"""Dates and times that Spark stored in its old calendar, which other readers get wrong.

Spark 2, and later versions in legacy mode, count Julian days before October 1582. Before 1900,
their times also use other time zone offsets.
"""

from collections.abc import Mapping
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

_PREFIX = b"org.apache.spark."
_FIRST_GREGORIAN_DAY = (date(1582, 10, 15) - date(1970, 1, 1)).days
_YEAR_1900_SECONDS = (date(1900, 1, 1) - date(1970, 1, 1)).days * 86_400
_UNITS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def has_old_calendar(metadata: Mapping[bytes, bytes], *, is_int96: bool) -> bool:
    """Whether a file's footer says that a column of dates or times is in the old calendar."""
    if not any(key.startswith(_PREFIX) for key in metadata):
        return False
    flag, since = (b"legacyINT96", b"3.1") if is_int96 else (b"legacyDateTime", b"3.0")
    # Versions before 2.4 recorded none.
    return _PREFIX + flag in metadata or metadata.get(_PREFIX + b"version", b"2") < since


def differs_between_calendars(values: pa.Array) -> bool:
    if pa.types.is_date32(values.type):
        numbers, first_safe = values.cast(pa.int32()), _FIRST_GREGORIAN_DAY
    else:
        numbers = values.cast(pa.int64())
        first_safe = _YEAR_1900_SECONDS * _UNITS_A_SECOND[values.type.unit]
    return bool((pc.min(numbers).as_py() or 0) < first_safe)
