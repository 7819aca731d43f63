"""Shards streamed over HTTP from a server that delays each answer, beside the same server without the delay."""

import os
import re
import subprocess
import sys
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.contest import Contender, Line, Row
from benchmarks.corpus import TEXT_SHARDS, shards
from benchmarks.rows.archives import WORKLOAD

DELAY = 0.05


class Ranges(BaseHTTPRequestHandler):
    """Uses sendfile, so that the server takes little of the cores that it shares with the reader."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(self.server.delay)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(self.server.folder / os.path.basename(self.path), "rb") as file:
            status = os.fstat(file.fileno())
            self.send_response(206)
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.send_header("Content-Range", f"bytes {first}-{last}/{status.st_size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            self.connection.sendfile(file, first, last + 1 - first)

    def log_message(self, *_):
        pass


def serve(folder, delay):
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Ranges)
    server.folder, server.delay = folder, delay
    print(server.server_port, flush=True)
    server.serve_forever()


def streamed(suffix, delay, corpus):
    import feedline as fl

    # The server ends with this run's process group.
    command = [sys.executable, "-m", __name__, corpus / TEXT_SHARDS, str(delay)]
    port = int(subprocess.Popen(command, stdout=subprocess.PIPE).stdout.readline())
    return fl.Loader(fl.stream(f"http://127.0.0.1:{port}/{path.name}" for path in shards(corpus, TEXT_SHARDS, suffix)))


ROWS = tuple(
    Row(
        "remote",
        f"{suffix[1:]} over HTTP",
        WORKLOAD,
        lines=(Line(Contender("`fl.Loader`", partial(streamed, suffix, DELAY), "50 ms added"), 0.8),),
        peers=(Contender("`fl.Loader`", partial(streamed, suffix, 0), "no delay"),),
    )
    for suffix in (".tar", ".tar.gz")
)

if __name__ == "__main__":
    serve(Path(sys.argv[1]), float(sys.argv[2]))
