"""Reads delimited text as columns, in whatever state a spreadsheet or an editor left it."""

# pyarrow.csv cannot read these files: it drops or refuses a row with more or fewer cells than the header, gives no line
# numbers for the rows that it keeps, and lets a stray quote swallow the lines after it. Arrow's kernels split the
# lines instead, and the csv module splits those of a batch that has quotes.

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.trace.importers.input_stream import InputStream

MAX_LINE: Final = 1 << 16
MAX_TITLE_LINES: Final = 100
BATCH_CHARACTERS: Final = 1 << 22

_DELIMITERS: Final = ",;\t|"
_PADDING: Final = " \t\"'=\0\x1a\xa0\ufeff"  # a spreadsheet writes 'text or ="text" to keep a cell as it is
_BLANK_OR_COMMENT: Final = r"^(?:$|```|# |#[^,;\t|]*$)"  # but #N/A starts a row that a spreadsheet has damaged
_GROUPED = re.compile(r"\d{1,3}([,.'\u2019 \xa0\u202f])\d{3}(?:\1\d{3})*", re.ASCII)
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d{1,30}))?e\+?(\d{1,2})", re.ASCII)
_WHOLE = re.compile(r"\+?\d{1,20}|0x[\da-f]{1,16}", re.ASCII)


class BadRow(Exception):
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


@dataclass
class RowBatch:
    """Consecutive rows of the table. A method raises BadRow for a cell that it cannot read."""

    header: list[str]
    rows: pa.ListArray
    lines: NDArray[Any]  # each row's line in the file
    is_last: bool

    def __len__(self) -> int:
        return len(self.rows)

    def head(self, count: int) -> "RowBatch":
        return RowBatch(self.header, self.rows[:count], self.lines[:count], False)

    def texts(self, column: str) -> pa.Array:
        index = self.header.index(column)
        lengths = self.rows.value_lengths().to_numpy()
        if len(short := np.flatnonzero(lengths <= index)):
            raise BadRow(int(short[0]), f"it has {lengths[short[0]]} of the header's {len(self.header)} fields")
        return pc.utf8_trim(self.rows.values.take(self.rows.offsets.to_numpy()[:-1] + index), _PADDING)

    def check_width(self) -> None:
        """Text beyond the last column means that the cells have shifted."""
        for row in np.flatnonzero(self.rows.value_lengths().to_numpy() > len(self.header)).tolist():
            if any(cell.strip(_PADDING) for cell in self.rows[row].as_py()[len(self.header) :]):
                raise BadRow(row, f"it has {len(self.rows[row])} fields, and the header has {len(self.header)}")

    def convert(self, column: str, read: Callable[[str], Any], dtype: str) -> NDArray[Any]:
        """`read` gets each distinct text once. Its ValueError says what is wrong, as in "is not a number"."""
        encoded = self.texts(column).dictionary_encode()
        codes = encoded.indices.to_numpy()
        values = []
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                values.append(read(text))
            except ValueError as error:
                cause = f"{text[:40]!r} {error}" if text else "is empty"
                raise BadRow(int(np.argmax(codes == code)), f"its {column} {cause}") from None
        return np.asarray(np.array(values, dtype)[codes])

    def integers(self, column: str) -> NDArray[np.uint64]:
        """Decimal or 0x hexadecimal; `(nil)` is zero."""
        texts = self.texts(column)
        try:
            return np.asarray(pc.if_else(pc.equal(texts, "(nil)"), "0", texts).cast(pa.uint64()).to_numpy())
        except pa.ArrowInvalid:
            # 2.000 is two only in a column where every cell has those three decimals.
            decimals = pc.all(pc.match_substring_regex(texts, r"[.,]000$")).as_py()
            return self.convert(column, lambda text: _integer(text[:-4] if decimals else text), "u8")


def _integer(text: str) -> int:
    text = text.lower()
    if text in ("(nil)", "nil", "nullptr"):
        return 0
    if match := _SCIENTIFIC.fullmatch(text):
        digits, exponent = match[2] or "", int(match[3])
        if len(digits) < exponent:
            raise ValueError("was rounded by a spreadsheet. Use the original log, or import its columns as text")
        text = str(Fraction(f"{match[1]}.{digits}0") * 10**exponent)
    text = re.sub(r"[.,](?:00?|0{4,})$", "", text)
    if match := _GROUPED.fullmatch(text):
        text = text.replace(match[1], "")
    if not _WHOLE.fullmatch(text) or (value := int(text, 16 if "x" in text else 10)) >> 64:
        raise ValueError("is not a whole number from 0 to 2**64, in decimal or with 0x")
    return value


def _split(line: str, delimiter: str) -> list[str]:
    # One line at a time, so that a stray quote cannot swallow the lines after it.
    line = line.replace("\0", "\ufffd")  # Python 3.10's reader refuses it
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _column_names(cells: list[str]) -> list[str]:
    return [" ".join(cell.strip(_PADDING + "#").lower().replace("_", " ").split()) for cell in cells]


class CsvTable:
    def __init__(self, source: InputStream) -> None:
        self._path = source.path
        self._text = io.TextIOWrapper(source.stream, source.encoding, errors="replace")
        self._line = 0
        self._delimiter = ","
        self._header_line = ""
        self.header: list[str] = []
        """The column names, in lower case."""
        self.skipped: list[str] = []
        """The lines above the header."""

    def find_header(self, is_header: Callable[[list[str]], bool]) -> bool:
        while self._line < MAX_TITLE_LINES and 0 < len(line := self._text.readline(MAX_LINE)) < MAX_LINE:
            self._line += 1
            for delimiter in _DELIMITERS:
                if is_header(names := _column_names(_split(line, delimiter))):
                    self.header, self._delimiter, self._header_line = names, delimiter, line
                    return True
            self.skipped.append(line)
        return False

    def batches(self) -> Iterator[RowBatch]:
        """The rows below the header, less blank ones, comments and repeats of the header."""
        batches = filter(len, map(self._batch, iter(self._read, "")))
        batch = next(batches, None)
        while batch is not None:
            following = next(batches, None)
            batch.is_last = following is None
            yield batch
            batch = following

    def error(self, line: int, cause: str) -> TraceError:
        return TraceError(f"{self._path}, line {line}: {cause}.")

    def _read(self) -> str:
        return self._text.read(BATCH_CHARACTERS) + self._text.readline(MAX_LINE + 1)

    def _batch(self, text: str) -> RowBatch:
        lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten()
        first = self._line + 1
        self._line += len(lines)
        if len(long := np.flatnonzero(pc.binary_length(pc.ascii_rtrim(lines, "\0")).to_numpy() > MAX_LINE)):
            raise self.error(first + long[0], f"it is longer than {MAX_LINE:,} characters, which no row of a log is")
        around = _PADDING + self._delimiter
        bare = pc.utf8_trim(lines, around)
        repeated = pc.equal(bare, self._header_line.rstrip("\n").strip(around))
        kept = pc.indices_nonzero(pc.invert(pc.or_(repeated, pc.match_substring_regex(bare, _BLANK_OR_COMMENT))))
        lines = lines.take(kept)
        if '"' in text:
            rows = pa.array([_split(line.rstrip("\0"), self._delimiter) for line in lines.to_pylist()], _ROW)
        else:
            rows = pc.split_pattern(lines, self._delimiter)
        return RowBatch(self.header, rows, first + kept.to_numpy().astype(np.int64), False)


_ROW: Final = pa.list_(pa.string())
