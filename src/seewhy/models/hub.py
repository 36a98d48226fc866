"""Downloading model files from the Hugging Face Hub: pinned, retried and verified."""

import hashlib
import logging
import re
import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open

from seewhy import defaults
from seewhy.errors import DownloadError

# The default backbone must not change when its repository does.
_PINNED_REVISIONS = {f"timm/{defaults.BACKBONE}": "4610ca143709d58a633b6397a74412c2c3842454"}
_RETRIED_STATUS_CODES = (429, 500, 502, 503, 504)
_MAX_ATTEMPTS, _MAX_RETRY_SECONDS = 5, 60
_TIMEOUT_SECONDS, _REFRESH_TIMEOUT_SECONDS = 60, 10
# Opening a connection raises OverflowError if its timeout exceeds 2**31 milliseconds.
_MAX_TIMEOUT_SECONDS = 2_000_000

logger = logging.getLogger(__name__)


def find_cached_file(repository: str, filename: str, revision: str | None = None) -> Path | None:
    """Return the file from the local cache, without using the network or verifying it."""
    revision = revision or _PINNED_REVISIONS.get(repository)
    path = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download_file(repository: str, filename: str, revision: str | None = None, *, refresh: bool = False) -> Path | None:
    """Return the cached path of a repository's file, or None if it has no such file.

    An intact cached file is used without asking the Hub. With `refresh`, the Hub is asked for a newer one, and
    the cached file is the fallback if it cannot be reached.
    """
    revision = revision or _PINNED_REVISIONS.get(repository)
    try:
        entry = try_to_load_from_cache(repository, filename, revision=revision)
    except HFValidationError as error:
        raise DownloadError(f"{repository!r} is not a repository's name; give hf-hub:OWNER/NAME") from error
    _limit_timeouts()
    if isinstance(entry, str) and _is_intact(cached := Path(entry)):
        try:
            return _download_once(repository, filename, revision, has_fallback=True) if refresh else cached
        except DownloadError:
            return cached
    if isinstance(entry, str):
        logger.warning("the cached %s of %s is damaged; downloading it again", filename, repository)
    elif entry is not None and not refresh:  # the cache has recorded that the file does not exist
        return None
    for attempt in range(1, _MAX_ATTEMPTS):
        try:
            return _download_once(repository, filename, revision, force=isinstance(entry, str))
        except DownloadError as error:
            response = _get_response(error)
            if response is None or response.status_code not in _RETRIED_STATUS_CODES:
                raise
            retry_after = response.headers.get("Retry-After", "")
            time.sleep(min(int(retry_after) if retry_after.isdecimal() else 2**attempt, _MAX_RETRY_SECONDS))
    return _download_once(repository, filename, revision, force=isinstance(entry, str))


def is_network_error(error: BaseException) -> bool:
    """The Hub's client raises its own errors and those of whichever HTTP library it uses, with no common base."""
    return type(error).__module__.startswith(("huggingface_hub", "http", "urllib", "requests"))


def create_download_error(name: str, error: Exception) -> DownloadError:
    if (response := _get_response(error)) is not None:
        cause = f"HTTP {response.status_code}"
    else:
        cause = getattr(error, "strerror", None) or type(error).__name__
    return DownloadError(
        f"cannot download {name} from huggingface.co ({cause}); check the name and the network, or copy the "
        "model's directory from another machine and give its path"
    )


def _limit_timeouts() -> None:
    """Lower the client's timeouts if they would overflow. The environment's values override any argument."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if getattr(constants, name) > _MAX_TIMEOUT_SECONDS:
            setattr(constants, name, _MAX_TIMEOUT_SECONDS)


def _download_once(
    repository: str, filename: str, revision: str | None, *, force: bool = False, has_fallback: bool = False
) -> Path | None:
    try:
        # Without a network this request fails at once, whereas the download would retry for a minute.
        timeout = _REFRESH_TIMEOUT_SECONDS if has_fallback else _TIMEOUT_SECONDS
        get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision), timeout=timeout)
        path = Path(hf_hub_download(repository, filename, revision=revision, force_download=force))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        # The client reports a full disk, a failed forced download and a failed Xet transfer with builtin types.
        if is_network_error(error) or isinstance(error, OSError | ValueError | RuntimeError):
            raise create_download_error(repository, error) from error
        raise
    if _is_intact(path):
        return path
    if force:
        raise DownloadError(f"the download of {filename} from {repository} is damaged; try again")
    # The client may have reused a damaged blob of another revision.
    return _download_once(repository, filename, revision, force=True)


def _get_response(error: BaseException | None) -> Any:
    """Return the HTTP response of `error` or of one of its causes; None if the server gave none."""
    if error is None:
        return None
    return getattr(error, "response", None) or _get_response(error.__cause__)


def _is_intact(path: Path) -> bool:
    """The cache names a file's blob by its checksum: SHA-256 for a large file, and git's SHA-1 for a small one."""
    # Only the first link counts: a blob may itself link to a store whose names are hashes of another kind.
    checksum = path.readlink().name if path.is_symlink() else ""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", checksum):  # without symbolic links, there are no blobs
        return path.suffix != ".safetensors" or _has_valid_header(path)
    prefix = b"blob %d\0" % path.stat().st_size
    digest = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(prefix, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == checksum


def _has_valid_header(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):  # it also checks the file's length
            return True
    except SafetensorError:
        return False
