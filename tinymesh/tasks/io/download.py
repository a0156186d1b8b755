"""The data directory, and atomic, validated downloads into it."""

import os
import uuid
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

import platformdirs
lazy import requests
lazy import urllib3

from tinymesh.fold.common.errors import DownloadError, TinymeshError

MAX_RETRIES = 2
MAX_REDIRECTS = 10
RETRY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))
BACKOFF_SECONDS = 0.5
TIMEOUT_SECONDS = 20.0


class UnreachableError(DownloadError):
    """The server is unreachable or the directory is not writable, so the file's availability is unknown."""


class UnpublishedError(DownloadError):
    """The server has no such file, or an empty one."""


def get_cache_directory() -> Path:
    """Return the user's cache directory for tinymesh."""
    return platformdirs.user_cache_path("tinymesh")


def resolve_data_directory(data: str | Path | None) -> Path:
    """Return `data` if it is set, else `TINYMESH_DATA`, else the cache directory."""
    return Path(data or os.environ.get("TINYMESH_DATA") or get_cache_directory()).expanduser()


def download_file(url: str, path: Path, validate: Callable[[Path], object]) -> None:
    """Download `url` to a temporary file, and rename that to `path` unless `validate` raises."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(fetch_body(url))
        validate(temporary_path)
        temporary_path.replace(path)
        return
    except DownloadError as error:
        error_type = type(error)
        reason = str(error)
    except TinymeshError as error:
        error_type = DownloadError
        detail = str(error).replace(str(temporary_path), path.name)[:200]
        reason = f"the response is not a valid file ({detail})"
    except OSError as error:
        error_type = UnreachableError
        reason = f"the directory {path.parent} is not writable ({error.strerror})"
    finally:
        if temporary_path.exists():
            temporary_path.unlink()
    raise error_type(f"cannot download {url}: {reason}. Download it manually and save it as {path}")


def fetch_body(url: str) -> bytes:
    """Return the response body of `url`. It is buffered, because urllib3 cannot retry a truncated stream."""
    retry_policy = urllib3.Retry(
        total=None,
        connect=MAX_RETRIES,
        read=MAX_RETRIES,
        status=MAX_RETRIES,
        other=MAX_RETRIES,
        redirect=MAX_REDIRECTS,
        status_forcelist=RETRY_STATUSES,
        raise_on_status=False,
        raise_on_redirect=False,
        backoff_factor=BACKOFF_SECONDS,
        respect_retry_after_header=False,
    )
    try:
        with create_pool_manager(url) as pool_manager:
            response = pool_manager.request("GET", url, retries=retry_policy, timeout=TIMEOUT_SECONDS)
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise translate_request_error(error) from None
    if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise UnpublishedError(f"the server returned HTTP {response.status} (no such file)")
    if response.status != HTTPStatus.OK:
        raise DownloadError(f"the server returned HTTP {response.status}")
    return response.data


def translate_request_error(error: Exception) -> DownloadError:
    """Return the `DownloadError` that describes a urllib3 `error`."""
    match getattr(error, "reason", error):
        case urllib3.exceptions.SSLError():
            return DownloadError("the server's TLS certificate could not be verified")
        case urllib3.exceptions.ReadTimeoutError():
            return DownloadError(f"the transfer stalled and timed out after {TIMEOUT_SECONDS:g} seconds")
        case urllib3.exceptions.ProtocolError():
            return DownloadError("the connection closed before the response was complete")
        case urllib3.exceptions.ConnectTimeoutError() | urllib3.exceptions.ProxyError():
            return UnreachableError("the server cannot be reached")
    return DownloadError(str(error))


def create_pool_manager(url: str) -> urllib3.PoolManager:
    """Create a pool for `url` with the environment's proxy and CA bundle, which urllib3 does not read itself."""
    settings = requests.Session().merge_environment_settings(url, {}, None, None, None)
    ca_path = settings["verify"] if isinstance(settings["verify"], str) else requests.utils.DEFAULT_CA_BUNDLE_PATH
    tls_options: dict[str, Any] = {"ca_cert_dir" if Path(ca_path).is_dir() else "ca_certs": ca_path}
    proxy = requests.utils.select_proxy(url, settings["proxies"])
    if not proxy:
        return urllib3.PoolManager(**tls_options)
    proxy_url = proxy if "://" in proxy else f"http://{proxy}"
    return cast(urllib3.PoolManager, requests.adapters.HTTPAdapter().proxy_manager_for(proxy_url, **tls_options))
