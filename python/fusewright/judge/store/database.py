"""The results database. docs/judge.md gives the schema."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fusewright.judge.entries import digest
from fusewright.judge.results import Result

VERSION = 1
_APPLICATION = 0x46577264
_BUSY_SECONDS = 300
_SCHEMA = (
    """CREATE TABLE results (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, task TEXT NOT NULL,
        candidate TEXT NOT NULL, fields TEXT NOT NULL)""",
    "CREATE INDEX results_by_entry ON results (task, candidate)",
    "CREATE TABLE texts (digest TEXT PRIMARY KEY, text TEXT NOT NULL)",
    """CREATE TABLE files (
        result TEXT NOT NULL REFERENCES results (id), name TEXT NOT NULL,
        digest TEXT NOT NULL REFERENCES texts, PRIMARY KEY (result, name))""",
    "CREATE TABLE measurements (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


class StoreError(Exception):
    """The database cannot be used."""


class Store:
    """Each use opens the file anew, so threads and processes can share it. The journal is SQLite's
    default, which unlike a write-ahead log also works on a network file system."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._measured: set[str] = set()
        if not create and not path.exists():
            raise StoreError(f"there is no {path}; `fusewright judge` makes one")
        with self._transaction(writes=create) as database:
            application, version, tables = database.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master)"
                " FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if create and not (application or tables):
                for statement in _SCHEMA:
                    database.execute(statement)
            elif application != _APPLICATION:
                raise StoreError(f"{path} is not a database of Fusewright's results")
            elif version > VERSION:
                raise StoreError(f"{path} has version {version}, which needs a newer Fusewright")

    @contextlib.contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            database = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)
            with contextlib.closing(database):
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise StoreError(f"cannot use {self.path}: {error}") from None

    def add(self, *results: Result) -> None:
        """One that is there already is left as it is."""
        with self._transaction(writes=True) as database:
            for result in results:
                database.execute(
                    "INSERT OR IGNORE INTO results VALUES (NULL, ?, ?, ?, ?)",
                    (
                        result.id,
                        result.task_digest,
                        result.candidate_digest,
                        json.dumps(result.as_json()),
                    ),
                )
                for name, text in result.files.items():
                    key, valid = digest(text), text.encode(errors="replace").decode()
                    database.execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", (key, valid))
                    database.execute(
                        "INSERT OR IGNORE INTO files VALUES (?, ?, ?)", (result.id, name, key)
                    )

    def results(self, task: str | None = None, candidate: str | None = None) -> list[Result]:
        """Oldest first, without their files. The arguments are digests."""
        given = {"task": task, "candidate": candidate}
        conditions = " AND ".join(["1", *(f"{name} = :{name}" for name in given if given[name])])
        with self._transaction() as database:
            query = f"SELECT fields FROM results WHERE {conditions} ORDER BY number"
            rows = database.execute(query, given).fetchall()
        return [Result.from_json(json.loads(fields)) for (fields,) in rows]

    def files(self, result: str) -> dict[str, str]:
        with self._transaction() as database:
            query = "SELECT name, text FROM files JOIN texts USING (digest) WHERE result = ?"
            return dict(database.execute(query, (result,)))

    def file_digests(self) -> list[tuple[str, str, str]]:
        """Each file's result, name and digest."""
        with self._transaction() as database:
            return database.execute("SELECT result, name, digest FROM files").fetchall()

    def texts(self) -> dict[str, str]:
        with self._transaction() as database:
            return dict(database.execute("SELECT digest, text FROM texts"))

    def find(self, key: object, *, anew: bool) -> Any:
        """A measurement, or None. With `anew`, only what this object has kept counts."""
        text = json.dumps(key, sort_keys=True)
        with self._transaction() as database:
            query = "SELECT value FROM measurements WHERE key = ?"
            row = database.execute(query, (text,)).fetchone()
        return json.loads(row[0]) if row and (text in self._measured or not anew) else None

    def keep(self, key: object, value: Any) -> None:
        text = json.dumps(key, sort_keys=True)
        self._measured.add(text)
        with self._transaction(writes=True) as database:
            database.execute(
                "INSERT OR REPLACE INTO measurements VALUES (?, ?)", (text, json.dumps(value))
            )

    def forget(self, keys: list[Any]) -> None:
        with self._transaction(writes=True) as database:
            texts = [(json.dumps(key, sort_keys=True),) for key in keys]
            database.executemany("DELETE FROM measurements WHERE key = ?", texts)

    def cached(self, key: object, measure: Callable[[], Any], *, anew: bool) -> Any:
        if (value := self.find(key, anew=anew)) is None:
            self.keep(key, value := measure())
        return value
