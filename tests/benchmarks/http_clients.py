"""Prints the processor time that `http.client` and urllib3 take for a request, for docs/networks.md."""

import http.client
import multiprocessing
import statistics
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

PIECE = 1 << 20
ZEROS = memoryview(bytes(46_000_000))
WORK = {
    "100 bytes each way": (100, 100),
    "240 KB each way": (240_000, 240_000),
    "46 MB down": (1, len(ZEROS)),
}


class Zeros(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", self.path[1:])
        self.end_headers()
        self.wfile.write(ZEROS[: int(self.path[1:])])


def seconds(post, up, down):
    target = memoryview(bytearray(down))
    times = []
    for _ in range(25 if down > PIECE else 2000):
        began = time.process_time()
        response = post(f"/{down}", [ZEROS[:up]], {"Content-Length": str(up)})
        for start in range(0, down, PIECE):
            response.readinto(target[start : start + PIECE])
        times.append(time.process_time() - began)
    return statistics.median(times)


def main():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Zeros)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    connection = http.client.HTTPConnection(*server.server_address)
    pool = urllib3.HTTPConnectionPool(*server.server_address, retries=False)

    def plain(*request):
        connection.request("POST", *request)
        return connection.getresponse()

    def pooled(*request):
        return pool.urlopen("POST", *request, preload_content=False, decode_content=False)

    for work, sizes in WORK.items():
        figures = (f"{seconds(post, *sizes) * 1e3:.3g} ms" for post in (plain, pooled))
        print("|", " | ".join([work, *figures]), "|")


if __name__ == "__main__":
    main()
