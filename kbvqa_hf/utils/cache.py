"""A persistent key-value cache in SQLite. Released metrics include this file, so it keeps Python 3.11 syntax."""

import sqlite3
import threading
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

CacheKey = str | bytes
CacheValue = int | bytes | None


class SQLiteCache:
    """One table of two columns, which threads and processes can share.

    Args:
        path: The database file, or None for a cache in memory. A file that is corrupt or not writable is bypassed
            with a warning.
        table: The name of the table.
        value_column: The name of the column that holds the values.
    """

    def __init__(self, path: Path | None, table: str, value_column: str) -> None:
        self._path, self._table, self._value_column = path, table, value_column
        self._lock = threading.Lock()
        try:
            self._connection = self._connect(path)
        except (OSError, sqlite3.DatabaseError) as error:
            self._bypass(error)

    def get_many(self, keys: Iterable[CacheKey]) -> dict[CacheKey, CacheValue]:
        """Return the stored value of each key that has one."""
        query = f"SELECT {self._value_column} FROM {self._table} WHERE key = ?"
        with self._lock:
            try:
                return {key: row[0] for key in keys if (row := self._connection.execute(query, [key]).fetchone())}
            except sqlite3.DatabaseError as error:
                self._connection.close()
                self._bypass(error)
                return {}

    def put_many(self, items: Mapping[CacheKey, CacheValue]) -> None:
        """Store `items` in one transaction."""
        with self._lock:
            try:
                with self._connection:
                    self._connection.executemany(f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)", items.items())
            except sqlite3.DatabaseError as error:
                self._warn(error)

    def close(self) -> None:
        self._connection.close()

    def _connect(self, path: Path | None) -> sqlite3.Connection:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(path or ":memory:", timeout=60, check_same_thread=False)
        try:
            connection.execute(f"CREATE TABLE IF NOT EXISTS {self._table} (key PRIMARY KEY, {self._value_column})")
        except sqlite3.DatabaseError:
            connection.close()
            raise
        return connection

    def _bypass(self, error: Exception) -> None:
        self._warn(error)
        self._connection = self._connect(None)

    def _warn(self, error: Exception) -> None:
        message = (
            f"The cache {self._path} is not usable ({error}), so results are not stored. Delete it, or fix access."
        )
        warnings.warn(message, stacklevel=4)
