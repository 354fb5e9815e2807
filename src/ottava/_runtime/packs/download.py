"""Fetches a pack over HTTP. It is held in memory until it has been checked, so a failure leaves no file."""

import email.utils
import http.client
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from datetime import UTC, datetime

from ottava._core.version import __version__
from ottava._runtime.packs import archive
from ottava._runtime.packs.instances import PackError

_WAITS = (5, 10, 20, 40)  # Seconds between the five tries.
_LONGEST_WAIT = 3600
_TIMEOUT = 60  # Seconds of silence after which a connection counts as broken.
_CHUNK = 2**20


class _Temporary(Exception):
    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def is_url(source: str) -> bool:
    return "://" in source


def shown(url: str) -> str:
    """Returns a URL without the parts that may hold a secret, because build logs are often public."""
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("?")[0].partition("#")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def fetch(url: str, note: Callable[[str], None]) -> bytes:
    """Returns the bytes at a URL, trying again after a temporary failure. `note` is told of each wait."""
    waits = iter(_WAITS)
    while True:
        try:
            return _try(url)
        except _Temporary as error:
            if (usual := next(waits, None)) is None:
                raise PackError(f"{len(_WAITS) + 1} tries failed, the last with {error}") from error
            wait = usual if error.retry_after is None else error.retry_after
            if wait > _LONGEST_WAIT:
                raise PackError(f"the server answered {error}, and asks for a wait of over an hour") from error
            note(f"The download failed with {error}. Trying again in {wait:.0f} s.")
            time.sleep(wait)


def _try(url: str) -> bytes:
    try:
        with _opener().open(_request(url), timeout=_TIMEOUT) as response:
            archive.check_size(response.length or 0)
            data = bytearray()
            while chunk := response.read(_CHUNK):
                data += chunk
                archive.check_size(len(data))
            if response.length:  # What is left of its Content-Length.
                raise _Temporary(f"a connection that closed {response.length} bytes early")
            return bytes(data)
    except urllib.error.HTTPError as error:
        with error:
            status = f"HTTP {error.code} {error.reason}"
            if error.code == 429 or 500 <= error.code < 600:
                raise _Temporary(status, _seconds(error.headers.get("Retry-After", "").strip())) from error
            raise PackError(f"the server answered {status}") from error
    except (ValueError, http.client.InvalidURL) as error:  # Its text may repeat the whole URL.
        raise PackError("it is not a valid URL") from error
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, str | ssl.SSLCertVerificationError):
            raise PackError(f"it cannot be fetched ({cause})") from error
        raise _Temporary(f"a broken connection ({type(cause).__name__}: {cause})") from error


def _request(url: str) -> urllib.request.Request:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise PackError("only http and https URLs are fetched")
    if parts.username is not None:
        raise PackError("a URL cannot hold a user name or a password: use a signed URL, or install a file")
    if not parts.hostname or parts.port == 0:  # Reading the port also checks its range.
        raise ValueError("there is no host or no port")
    return urllib.request.Request(url, headers={"User-Agent": f"ottava/{__version__}"})


def _opener() -> urllib.request.OpenerDirector:
    """Returns an opener without handlers for other schemes, so that a redirect cannot leave HTTP."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.UnknownHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.HTTPRedirectHandler,
        urllib.request.HTTPErrorProcessor,
    ):
        opener.add_handler(handler())
    return opener


def _seconds(retry_after: str) -> float | None:
    """Returns the wait that a Retry-After header asks for, as a number of seconds or as a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        when = email.utils.parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return max(0.0, (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
