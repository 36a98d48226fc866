"""The feature cache: pooled features by the content of the image and of the model."""

import hashlib
import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from seewhy.utils.files import get_cache_directory

MAX_BYTES = 2**30
_CHECKSUM_SIZE = 8
_MAX_PENDING_ROWS = 200  # what a killed run loses

logger = logging.getLogger(__name__)


def get_cache_path() -> Path:
    return get_cache_directory() / "features.sqlite"


class FeatureCache:
    """Vectors by image digest, under a `model_key` that describes everything else that they depend on.

    The cache only saves time. A damaged row counts as missing. If the database fails, the cache warns once and
    then does nothing, as it does without a `model_key`.
    """

    def __init__(self, model_key: str | None) -> None:
        self._key_prefix = hashlib.sha256((model_key or "").encode()).digest()[:16]
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._pending_rows: list[tuple[bytes, bytes]] = []
        if model_key is not None:
            with self._access_database():
                get_cache_path().parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._database = sqlite3.connect(get_cache_path(), timeout=30, check_same_thread=False)
                self._database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, vector BLOB)")

    def get_vector(self, digest: bytes) -> np.ndarray | None:
        key, value = self._key_prefix + digest, b""
        with self._access_database():
            if self._database is not None:
                query = "SELECT CAST(vector AS BLOB) FROM features WHERE key = ?"
                value = (self._database.execute(query, [key]).fetchone() or [b""])[0] or b""
        checksum, content = value[:_CHECKSUM_SIZE], value[_CHECKSUM_SIZE:]
        return np.frombuffer(content, "<f4") if checksum == _compute_checksum(key, content) else None

    def put_vector(self, digest: bytes, vector: np.ndarray) -> None:
        key, content = self._key_prefix + digest, vector.astype("<f4").tobytes()
        self._pending_rows.append((key, _compute_checksum(key, content) + content))
        if len(self._pending_rows) >= _MAX_PENDING_ROWS:
            self._flush_rows()

    def close(self) -> None:
        self._flush_rows()
        with self._lock:
            self._close_database()

    def _close_database(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            database.close()

    def _flush_rows(self) -> None:
        rows, self._pending_rows = self._pending_rows, []
        with self._access_database():
            if self._database is None or not rows:
                return
            with self._database as database:
                database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
                page_count, free_count, page_size = (
                    database.execute(f"PRAGMA {name}").fetchone()[0]
                    for name in ("page_count", "freelist_count", "page_size")
                )
                if (page_count - free_count) * page_size > MAX_BYTES:  # evict the oldest quarter
                    limit = "SELECT (3 * min(rowid) + max(rowid)) / 4 FROM features"
                    database.execute(f"DELETE FROM features WHERE rowid <= ({limit})")

    @contextmanager
    def _access_database(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            # SQLite's message about a damaged schema may itself be undecodable.
            except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
                self._close_database()
                logger.warning("continuing without the feature cache (%s); check or delete %s", error, get_cache_path())


def _compute_checksum(key: bytes, content: bytes) -> bytes:
    """It covers the key, so that a vector under another image's key is detected too."""
    return hashlib.blake2b(key + content, digest_size=_CHECKSUM_SIZE).digest()
