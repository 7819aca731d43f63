"""Storage servers on loopback, and settings that keep their clients from looking for any other host."""

import base64
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import urllib.request
from collections import deque
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from helpers import eventually

HOST = "127.0.0.1"
SECRET = "hunter2-s3cr3t"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "GCSFS_NO_TELEMETRY": "1",  # or it may probe the metadata service
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # or it uses gRPC, which the emulator lacks
    "NO_GCE_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_ETAG_TIMEOUT": "10",
    "no_proxy": HOST,
}


def keep_to_loopback(patch):
    """Returns a list that gains each other host that a client is kept from, since it may hide the error."""
    for name, value in ENVIRONMENT.items():
        patch.setenv(name, value)
    resolve, connect = socket.getaddrinfo, socket.socket.connect
    refused = []

    def check(host):
        if host != HOST:
            refused.append(host)
            raise PermissionError(f"A client looked for {host}.")

    def checked_resolve(host, *arguments, **options):
        check(host)
        return resolve(host, *arguments, **options)

    def checked_connect(self, address):
        check(address[0] if isinstance(address, tuple) else HOST)
        return connect(self, address)

    patch.setattr(socket, "getaddrinfo", checked_resolve)
    patch.setattr(socket.socket, "connect", checked_connect)
    return refused


class Web(ThreadingHTTPServer):
    """Serves `files`. Each request takes the next of `faults`: a status, "cut", "stall", a function or None."""

    request_queue_size = 128

    def __init__(self, context=None):
        super().__init__((HOST, 0), _Handler)
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if context else 'http'}://{HOST}:{self.server_port}"
        self.files, self.redirects, self.faults = {}, {}, deque()
        self.requests = []  # path with query, range, Authorization
        self.serves_ranges = self.gives_versions = True
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # Clients hang up on what they no longer need.
            super().handle_error(request, address)

    def put(self, name, data):
        self.files[name] = data
        return f"{self.url}/{quote(name)}"

    def answer(self, path, query):
        return self.files.get(path)


class Hub(Web):
    """The part of Hugging Face's API that lists and serves the dataset "team/data"."""

    def answer(self, path, query):
        if match := re.fullmatch(r"api/datasets/team/data/tree/main/?(.*)", path):
            prefix = match[1] and match[1] + "/"
            names = {name for name in self.files if name.startswith(prefix)}
            names |= {name[: slash.start()] for name in names for slash in re.finditer("/", name)} - {match[1]}
            deep = "recursive=true" in query.lower()
            inner = [name for name in names if name.startswith(prefix) and (deep or "/" not in name[len(prefix) :])]
            return json.dumps([self._describe(name) for name in inner]).encode() if inner else None
        if re.fullmatch(r"api/datasets/team/data(/revision/main)?", path):
            return b'{"id": "team/data"}'
        return self.files.get(path.removeprefix("datasets/team/data/resolve/main/"))

    def _describe(self, name):
        kind = "file" if name in self.files else "directory"
        return {"type": kind, "path": name, "size": len(self.files.get(name, b"")), "oid": "0" * 40}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        server.requests.append((self.path, wanted, self.headers["Authorization"]))
        fault = None
        with suppress(IndexError):
            fault = server.faults.popleft()
        if callable(fault):
            fault = fault()
        path, _, query = self.path[1:].partition("?")
        if isinstance(fault, int):
            return self._reply(fault, {"Retry-After": 1} if fault == 429 else {})
        if path in server.redirects:
            return self._reply(302, {"Location": server.redirects[path]})
        if (data := server.answer(unquote(path), query)) is None:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'} if server.gives_versions else {}
        if not (wanted and server.serves_ranges):
            return self._reply(200, headers, data, fault)
        first, last = map(int, re.findall(r"\d+", wanted))
        if first >= len(data):
            return self._reply(416, headers)
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self._reply(206, headers, data[first : last + 1], fault)

    def _reply(self, status, headers, body=b"", fault=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault:
            # A client may drop what came together with the end of the connection.
            self.server.ended.wait(0.1 if fault == "cut" else None)
            self.close_connection = True

    def log_message(self, *_):
        pass


@dataclass
class Bucket:
    url: str
    options: dict
    put: Callable[[str, bytes], object]


@contextmanager
def _running(*command, folder):
    """Starts a server whose port is "{}" in `command`, and gives its URL."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen([part.format(port) for part in command], cwd=folder, stdout=output, stderr=output)
    try:
        eventually(lambda: process.poll() is not None or listens(), 60)
        assert listens(), log.read_text()
        yield f"http://{HOST}:{port}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def s3(folder):
    import s3fs

    with _running(sys.executable, "-m", "moto.server", "-H", HOST, "-p", "{}", folder=folder) as url:
        options = {"endpoint_url": url, "key": "dummy", "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}
        client = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        client.call_s3("create_bucket", Bucket="data")
        yield Bucket("s3://data", options, lambda name, data: client.pipe_file(f"data/{name}", data))


@contextmanager
def gcs(folder):
    start = ("gcp_storage_emulator", "start", "-M", "-H", HOST, "--port", "{}", "--default-bucket", "data")
    with _running(sys.executable, "-m", *start, folder=folder) as url:

        def put(name, data):
            address = f"{url}/upload/storage/v1/b/data/o?uploadType=media&name={quote(name)}"
            request = urllib.request.Request(address, data, {"Content-Type": "application/octet-stream"})
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

        yield Bucket("gs://data", {"endpoint_url": url, "token": "anon", "project": "dummy"}, put)


@contextmanager
def azure(folder):
    if not (program := shutil.which("azurite-blob")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs azurite-blob: npm install --global azurite")
    from azure.storage.blob import ContainerClient

    key = base64.b64encode(SECRET.encode()).decode()
    flags = ("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--blobHost", HOST, "--blobPort")
    with _running("env", f"AZURITE_ACCOUNTS=dummy:{key}", program, *flags, "{}", folder=folder) as url:
        login = f"DefaultEndpointsProtocol=http;AccountName=dummy;AccountKey={key};BlobEndpoint={url}/dummy;"
        with ContainerClient.from_connection_string(login, "data") as client:
            client.create_container()
            options = {"connection_string": login}
            yield Bucket("az://data", options, lambda name, data: client.upload_blob(name, data, overwrite=True))


@contextmanager
def hub(folder):
    from huggingface_hub import constants

    with Hub() as server, pytest.MonkeyPatch.context() as patch:
        # It reads the environment when it is imported, which another test may have done.
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        yield Bucket("hf://datasets/team/data", {"endpoint": server.url, "token": SECRET}, server.put)


def numbers(samples):
    """Of samples that `numbered_tar` wrote."""
    return [int(sample["cls"]) for sample in samples]
