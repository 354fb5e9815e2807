"""Downloads, from a server on loopback."""

import email.utils
import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from ottava._runtime.packs import archive, download


@pytest.fixture
def server(pack, monkeypatch):
    """Gives each of its `answers` in turn: a status with headers, or the name of a fault."""
    state = SimpleNamespace(answers=[], waits=[], data=archive.encode(pack))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = state.answers.pop(0)
            if answer == "hang up":
                return
            status, headers, body = 200, {"Content-Length": len(state.data)}, state.data
            if answer == "cut":
                body = body[:100]
            elif answer == "cut chunk":
                headers, body = {"Transfer-Encoding": "chunked"}, b"ff\r\nshort"
            elif answer == "no length":
                headers = {}
            elif answer != 200:
                (status, headers), body = (answer, {}) if isinstance(answer, int) else answer, b""
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=state.waits.append))
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        state.host = f"127.0.0.1:{listener.server_port}"
        state.url = f"http://{state.host}/my.pack?token=secret"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        listener.shutdown()


@pytest.mark.parametrize(
    ("answers", "waits"),
    [
        ([200], []),
        (["no length"], []),
        ([(302, {"Location": "/elsewhere"}), 200], []),
        ([429, 500, 503, 599, 200], [5, 10, 20, 40]),
        (["hang up", "cut", "cut chunk", 200], [5, 10, 20]),
        ([(429, {"Retry-After": 77}), (503, {"Retry-After": 0}), (503, {"Retry-After": "soon"}), 200], [77, 0, 20]),
        ([(503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), 200], [0]),
    ],
)
def test_it_tries_until_it_has_the_pack(kernels, server, home, answers, waits):
    server.answers += answers
    printed = kernels("install", server.url, "--sha256", hashlib.sha256(server.data).hexdigest())
    assert (server.answers, server.waits) == ([], waits)
    assert printed.count("Trying again") == len(waits)
    assert [path.read_bytes() for path in (home / "packs").iterdir()] == [server.data]


def test_retry_after_may_be_a_date(kernels, server):
    server.answers += [(429, {"Retry-After": email.utils.formatdate(time.time() + 600, usegmt=True)}), 200]
    kernels("install", server.url)
    assert server.waits == [pytest.approx(600, abs=30)]


@pytest.mark.parametrize(
    ("answers", "waits", "message"),
    [
        ([500, "cut", 429, 502, 504], [5, 10, 20, 40], "5 tries failed, the last with HTTP 504"),
        ([503] * 4 + ["cut"], [5, 10, 20, 40], "the last with a connection that closed"),
        ([404], [], "the server answered HTTP 404"),
        ([503, 403], [5], "the server answered HTTP 403"),
        ([(429, {"Retry-After": "9" * 400})], [], "a wait of over an hour"),
        ([(200, {"Content-Length": 2**40})], [], "oversized"),
        ([(200, {"Content-Length": 0})], [], "it is empty"),
        ([200], [], "its SHA-256 is"),
    ],
)
def test_a_failure_leaves_nothing(kernels, server, tmp_path, answers, waits, message):
    server.answers += answers
    printed = kernels("install", server.url, *(["--sha256", "0" * 64] if "SHA" in message else []), status=1)
    assert message in printed.splitlines()[-1]
    assert "secret" not in printed
    assert (server.answers, server.waits, list(tmp_path.iterdir())) == ([], waits, [])


def test_a_body_of_no_stated_length_is_limited_too(kernels, server, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BYTES", 100)
    server.answers.append("no length")
    with pytest.raises(archive.PackError, match="oversized"):
        download.fetch(server.url, print)


def test_a_redirect_cannot_leave_http(kernels, server):
    server.answers.append((302, {"Location": f"ftp://{server.host}/my.pack"}))
    assert "unknown url type: ftp" in kernels("install", server.url, status=1)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://{}/my.pack", "only http and https"),
        ("http://me:secret@{}/my.pack", "cannot hold a user name"),
        ("http://{}/my pack?secret", "not a valid URL"),
        ("http:///my.pack", "not a valid URL"),
    ],
)
def test_a_bad_url_is_not_tried(kernels, server, url, message):
    printed = kernels("install", url.format(server.host), status=1)
    assert message in printed
    assert "secret" not in printed
    assert server.waits == []
