"""A loopback HTTP server for the simulator's files."""

import threading
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import tinymesh
from tinymesh.tasks.io import download
from tinymesh.tasks.mbta.files import DAILY_DATASET

FIRST_DATE = date(2025, 12, 31)
LAST_DATE = date(2026, 1, 1)


class FileServer(ThreadingHTTPServer):
    """Serves `directory`, and records each request path.

    `faults` maps a substring of the path to a status code, a response body, "truncate" or "stall",
    or to a list of these that is consumed one item per request.
    """

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.directory = directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = {}
        self.stall_started = threading.Event()
        self.shutdown_started = threading.Event()


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = next((fault for key, fault in self.server.faults.items() if key in self.path), None)
        if isinstance(fault, list):
            fault = fault.pop(0)
        path = self.server.directory / urlsplit(self.path).path.lstrip("/").replace(f"{DAILY_DATASET}/", "lamp/")
        if isinstance(fault, bytes):
            status, body = 200, fault
        else:
            status, body = (200, path.read_bytes()) if path.exists() else (404, b"")
        self.send_response(fault if isinstance(fault, int) else status)
        self.send_header("Location", self.path)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault in ("truncate", "stall") else body)
        if fault == "stall":
            self.server.stall_started.set()
            self.server.shutdown_started.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def server_directory(tmp_path_factory):
    return tinymesh.simulate(tmp_path_factory.mktemp("server"), days=2, start=FIRST_DATE)


@pytest.fixture
def server(server_directory, monkeypatch):
    with FileServer(server_directory) as file_server:
        threading.Thread(target=file_server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TINYMESH_MBTA_URL", file_server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(download, "BACKOFF_SECONDS", 0)
        yield file_server
        file_server.shutdown_started.set()
        file_server.shutdown()
