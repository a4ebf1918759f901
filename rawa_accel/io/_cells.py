"""The contents of cells: numbers as people write them, missing values, and text."""

import math
import re
import unicodedata
import uuid
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from rawa_accel._utils.arrays import HostArray

_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+−]?\d+)?")
_FRACTION = re.compile(r"[.,]0*[1-9]|[eE][-−]")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_QUANTITY = re.compile(
    r"\W*\d[\d.,\s]*+(\W*|(?<=\s)\w+)|\W*\d+[.,]\d++\w+"  # 12 kDa, 5%, 1.234,5
    r"|(array\()?[\[({].*[\])}]|[-+.\deE]+([;,|\s]+[-+.\deE]+){2,}",  # A vector, as text.
    re.DOTALL,
)
_FLAG = re.compile(r"(1(?:[.,]0+)?|true|yes|x)|0(?:[.,]0+)?|false|no", re.IGNORECASE)
_SEQUENCE = re.compile(r"[A-Z][A-Z*-]{24,}|[a-z][a-z*-]{24,}")
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # What `str.strip` removes.
_FORMULA = r"^\s*[=@+\-＝＠＋－]\s*\S"
_SIGNED_NUMBER = r"^[+\-]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+\-]?[0-9]+)?$"
_SPLIT = re.compile(
    r"((new|external|independent)[ _-])?"
    r"(?:(?P<test>test(?:ing)?|h[oe]ld[ _-]?out)|train(ing)?|val|valid|validation|dev)"
    r"([ _-]?set)?",
    re.IGNORECASE,
)
_MAX_LIST_ITEMS = 1000

NULLS = [
    *("", "NA", "N/A", "n/a", "#N/A", "<NA>", "N.A.", "n.a.", "NaN", "nan", "NAN", "\\N", "?"),
    *("NULL", "Null", "null", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"),
]
"""Cells that are a missing value in any column."""
PLACEHOLDERS = [
    *("na", "None", "none", "NONE", "missing", "Missing", "ND", "n.d.", "N.D."),
    *("-", "--", "–", "—", "."),
]
"""Cells that are a missing value among numbers, but a category among words."""
_NOT_VALUES = frozenset([*NULLS, *PLACEHOLDERS, "Inf", "-Inf", "inf", "-inf"])


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def is_quantity(cell: str) -> bool:
    """Return whether `cell` is a number with a unit or a sign such as "<", or a vector as text."""
    return _QUANTITY.fullmatch(cell) is not None


def is_sequence(cell: str) -> bool:
    """Return whether `cell` is letters of one case, and longer than a word would be."""
    return _SEQUENCE.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return cell in _NOT_VALUES


def is_word(cell: str) -> bool:
    """Return whether `cell` is text, and neither a value nor a missing one."""
    return not (is_number(cell) or is_missing(cell) or cell.lower() in ("true", "false"))


def parse_flag(cell: str) -> bool | None:
    """Return the truth value of a cell such as 0, 1, True, yes or x, or None for other text."""
    return None if (flag := _FLAG.fullmatch(cell)) is None else flag[1] is not None


def parse_split(cell: str) -> str:
    """Return the set in which a word such as "testing" puts its row: "train", "test" or ""."""
    return "" if (word := _SPLIT.fullmatch(cell)) is None else "test" if word["test"] else "train"


def is_majority(flags: Iterable[object]) -> bool:
    """Return whether more than half of `flags` are true."""
    return sum(1 if flag else -1 for flag in flags) > 0


def is_mostly_numbers(cells: Sequence[str]) -> bool:
    """Return whether most of the cells that are not missing are numbers."""
    number_count = sum(map(bool, map(_NUMBER.fullmatch, cells)))
    return 2 * number_count > len(cells) - sum(map(_NOT_VALUES.__contains__, cells))


def has_fractions(cells: Iterable[str]) -> bool:
    """Return whether any cell is a fraction. 7.0, which pandas writes beside NaN, is not."""
    return any(is_number(cell) and _FRACTION.search(cell) for cell in cells)


def is_row_counter(cells: Sequence[str]) -> bool:
    """Return whether the cells are 0, 1, 2... or 1, 2, 3..."""
    digits = [cell.lstrip("0") or "0" for cell in cells if cell]
    return any(digits == [str(first + i) for i in range(len(cells))] for first in (0, 1))


def infer_decimal_mark(cells: Sequence[str]) -> str:
    """Return the more common mark, among numbers in which it cannot be separating thousands."""
    if "," not in "".join(cells):
        return "."
    clear = "".join(cell for cell in cells if is_number(cell) and not _THOUSANDS.fullmatch(cell))
    return "," if clear.count(",") > clear.count(".") else "."


def normalize_text(text: str) -> str:
    """Return `text` in NFC, without the NULs with which fixed-width exports pad it."""
    return unicodedata.normalize("NFC", text).rstrip("\0")


def split_first_word(text: str) -> tuple[str, str]:
    first, rest, *_ = *text.split(None, 1), "", ""
    return first, rest


def parse_numbers(cells: pl.Series, decimal: str) -> tuple[HostArray, pl.Series]:
    """Return each text cell's number or NaN, and its text or null if it is a number or in `NULLS`.

    True is 1 and False is 0. A number with the other decimal mark, and infinity, are text.
    """
    digits = cells.str.replace_many([",", "."], [".", ","]) if decimal == "," else cells
    numbers = digits.cast(pl.Float64, strict=False).to_numpy(writable=True)
    words = cells.clear(len(cells))
    if len(rows := np.flatnonzero(~np.isfinite(numbers))):
        cleaned = digits.gather(rows).str.strip_chars(_WHITESPACE).str.to_lowercase()
        cleaned = cleaned.str.replace_all("−", "-").replace({"true": "1", "false": "0"})
        retried = cleaned.cast(pl.Float64, strict=False).to_numpy()
        numbers[rows] = np.where(np.isfinite(retried), retried, np.nan)
        texts = read_text(cells.gather(rows))
        is_text = ~np.isfinite(retried) & ~texts.is_in(NULLS).to_numpy()
        if is_text.any():
            words = words.scatter(rows[is_text], texts.filter(is_text))
    return numbers, words


def format_cell(value: object) -> str:
    """Return a typed value as a text file would have it. A class stored as 2.0 is "2"."""
    if type(value) is float:
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if type(value) is bytes:
        text = value.decode(errors="replace")
        if "\ufffd" in text or (len(value) == 16 and not text.rstrip("\0").isprintable()):
            return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()
        value = text
    return "" if value is None else str(value).strip()


def is_label_list(column: pl.Series) -> bool:
    """Return whether a column holds short lists of names or integers."""
    if not isinstance(dtype := column.dtype, pl.List):
        return False
    is_scalar = not (dtype.inner.is_nested() or dtype.inner.is_float() or dtype.inner == pl.Binary)
    return is_scalar and not (column.list.len() > _MAX_LIST_ITEMS).any()


def read_text(column: pl.Series) -> pl.Series:
    """Return a column of any type as stripped text, with "" for null, and lists joined by ";"."""
    if isinstance(column.dtype, pl.Duration):
        column = column.dt.total_seconds(fractional=True)
    dtype = column.dtype
    if is_label_list(column):
        column = column.cast(pl.List(pl.String)).list.join(";").replace("", "[]")
    elif dtype.is_nested():  # Each value could take megabytes as text.
        column = pl.Series(["", "a nested value"]).gather(column.is_not_null().cast(pl.UInt32))
    elif isinstance(dtype, pl.Datetime):  # In UTC, since Polars panics on a zone such as "+05:30".
        column = column.to_physical().cast(pl.Datetime(dtype.time_unit)).cast(pl.String)
    elif dtype.is_integer() or dtype in (pl.Categorical, pl.Enum, pl.Null, pl.Date):
        column = column.cast(pl.String)
    elif dtype != pl.String:
        column = pl.Series(list(map(format_cell, column.to_list())), dtype=pl.String)
    text = column.fill_null("").str.strip_chars(_WHITESPACE)
    if text.str.starts_with("'").any():  # Undo `escape_formulas`.
        bare = text.str.strip_prefix("'")
        text = bare.zip_with(bare.str.contains(_FORMULA), text)
    return text


def escape_formulas(cells: pl.Expr) -> pl.Expr:
    """Put an apostrophe before each cell that a spreadsheet would run as a formula."""
    is_formula = cells.str.contains(_FORMULA) & ~cells.str.contains(_SIGNED_NUMBER)
    return pl.when(is_formula).then(cells.str.replace("^", "'")).otherwise(cells)
