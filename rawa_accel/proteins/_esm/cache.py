"""An on-disk cache of embeddings, so that no sequence goes through the same model twice.

It is one SQLite file, which handles crashes and concurrent processes. It holds hashes of the
sequences, not the sequences. A failure of the cache costs only time.
"""

import hashlib
import logging
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.files import get_cache_directory

logger = logging.getLogger(__name__)

MAX_BYTES = 2**31
_LOCK_TIMEOUT_SECONDS = 30
# A commit waits for the disk, so rows are buffered for this long.
_COMMIT_INTERVAL_SECONDS = 2.0
_CHECKSUM_BYTES = 4
_SCHEMA = """
CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, features BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_time ON uses (time);
"""
_RECORD_USE = "INSERT OR REPLACE INTO uses VALUES (?, ?)"

RowsBySequence = dict[str, HostArray]


class EmbeddingCache:
    """The float32 rows of one `namespace`, which is text that names all that they depend on."""

    def __init__(self, namespace: str, enabled: bool) -> None:
        self._namespace = namespace
        directory = get_cache_directory("embeddings") if enabled else None
        self._path = directory and directory / "rows.sqlite"

    def read_rows(self, sequences: list[str]) -> RowsBySequence:
        """Return the cached rows of `sequences`. A row with a wrong checksum counts as missing."""
        rows: RowsBySequence = {}
        if self._path is None:
            return rows
        with self._disable_on_error(), closing(self._connect()) as database, database:
            for sequence in sequences:
                key = self._compute_key(sequence)
                query = "SELECT CAST(features AS BLOB) FROM rows WHERE key = ?"
                for (blob,) in database.execute(query, [key]):
                    if blob and blob == _append_checksum(key, data := blob[:-_CHECKSUM_BYTES]):
                        rows[sequence] = np.frombuffer(data, "<f4")
                        database.execute(_RECORD_USE, (key, time.time()))
        return rows

    def write_batches(
        self, batches: Iterable[tuple[list[str], Sequence[HostArray]]]
    ) -> RowsBySequence:
        """Store (sequences, rows) batches as they arrive and on an interruption, and return all."""
        rows: RowsBySequence = {}
        pending: RowsBySequence = {}
        last_commit = time.monotonic()
        try:
            for sequences, batch_rows in batches:
                pending.update(zip(sequences, batch_rows, strict=True))
                if time.monotonic() - last_commit > _COMMIT_INTERVAL_SECONDS:
                    self._write_rows(pending)
                    rows.update(pending)
                    pending, last_commit = {}, time.monotonic()
        finally:
            self._write_rows(pending)
        return rows | pending

    def _write_rows(self, rows: RowsBySequence) -> None:
        if self._path is None or not rows:
            return
        with self._disable_on_error(), closing(self._connect()) as database, database:
            for sequence, row in rows.items():
                key = self._compute_key(sequence)
                blob = _append_checksum(key, row.astype("<f4").tobytes())
                database.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", (key, blob))
                database.execute(_RECORD_USE, (key, time.time()))
                while _get_used_bytes(database) > MAX_BYTES and _evict_oldest_row(database):
                    pass

    def _compute_key(self, sequence: str) -> bytes:
        return hashlib.sha256(f"{self._namespace}\n{sequence}".encode()).digest()

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(str(self._path), timeout=_LOCK_TIMEOUT_SECONDS)
        try:
            database.executescript(_SCHEMA)
        except sqlite3.Error:
            database.close()
            raise
        return database

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            path, self._path = self._path, None
            logger.warning("The embedding cache %s is disabled for this run: %s.", path, error)
            code = getattr(error, "sqlite_errorcode", None)
            if path and code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    path.unlink()  # The next run creates a new file.


def _append_checksum(key: bytes, data: bytes) -> bytes:
    """Append a CRC that covers the key too, so that a damaged index cannot swap two rows."""
    return data + zlib.crc32(key + data).to_bytes(_CHECKSUM_BYTES)


def _get_used_bytes(database: sqlite3.Connection) -> int:
    names = "page_count", "freelist_count", "page_size"
    pages, free, size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
    return (pages - free) * size


def _evict_oldest_row(database: sqlite3.Connection) -> bool:
    """Delete the least recently used row, and return whether there was one."""
    oldest = database.execute("SELECT key FROM uses ORDER BY time LIMIT 1").fetchone()
    if oldest is None:
        return False
    for table in ("rows", "uses"):
        database.execute(f"DELETE FROM {table} WHERE key = ?", oldest)
    return True
