"""Caches each image file's embedding, by the file's content."""

import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

log = logging.getLogger("lcsdk")

_MAX_ROW_COUNT = 200_000


class EmbeddingCache:
    """A table of bytes by key in the SQLite file at `path`, which drops its oldest rows.

    Each write is committed, so an interrupted run keeps its work. A cache that cannot be used
    gives a warning and then behaves as an empty one; a corrupt file is deleted.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_usable = True
        with suppress(OSError):  # reported by the first statement
            path.parent.mkdir(parents=True, exist_ok=True)

    def read_values(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """Return the value of each of `keys` that is in the cache."""
        return dict(self._execute("SELECT * FROM entries WHERE key = ?", [(k,) for k in keys]))

    def write_values(self, values: dict[bytes, bytes]) -> None:
        """Store `values`, by key."""
        self._execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", list(values.items()))

    def evict_oldest(self) -> None:
        """Delete all but the `_MAX_ROW_COUNT` rows that were written last."""
        statement = "DELETE FROM entries WHERE rowid <= (SELECT max(rowid) FROM entries) - ?"
        self._execute(statement, [(_MAX_ROW_COUNT,)])

    def _execute(
        self, statement: str, parameter_rows: list[tuple[object, ...]]
    ) -> list[tuple[bytes, bytes]]:
        if not self._is_usable:
            return []
        try:
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value)")
                return [row for p in parameter_rows for row in database.execute(statement, p)]
        except sqlite3.DatabaseError as error:
            log.warning("embeddings are not cached in %s: %s", self._path, error)
            self._is_usable = False
            if not isinstance(error, sqlite3.OperationalError):  # corrupt, not locked or read-only
                with suppress(OSError):
                    self._path.unlink()
            return []
