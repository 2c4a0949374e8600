"""A real nginx with deploy/nginx.conf, in front of two replicas."""

import contextlib
import re
import shutil
import socket
import socketserver
import struct
import subprocess
import threading

import pytest

from benchmarks.servers import free_port
from tests.server.process import until
from tests.support import ROOT


@contextlib.contextmanager
def name_server(replicas):
    """Answers `kobento-N` with the address that the Nth replica has now."""

    class Lookup(socketserver.DatagramRequestHandler):
        def handle(self):
            query = self.rfile.read()
            address = socket.inet_aton(replicas[int(re.search(rb"kobento-(\d)", query)[1]) - 1].host)
            header = query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
            self.wfile.write(header + query[12:] + struct.pack("!3HIH", 0xC00C, 1, 1, 600, 4) + address)

    with socketserver.UDPServer(("127.0.0.1", 0), Lookup) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def self_signed(folder):
    files = ["-out", folder / "certificate.pem", "-keyout", folder / "key.pem"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run(["openssl", *request, *files], check=True, capture_output=True)
    return f" ssl; ssl_certificate {folder}/certificate.pem; ssl_certificate_key {folder}/key.pem"


@contextlib.contextmanager
def nginx(folder, replicas, https=False):
    """Gives its URL. It reaches the replicas from another address than theirs, as it would from another host."""
    program, port = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), free_port()
    if not program:
        pytest.skip("nginx is not installed")
    listen = f"proxy_bind 127.0.0.9; listen 127.0.0.1:{port}{self_signed(folder) if https else ''}"
    temporary = "".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    with name_server(replicas) as name_server_port:
        site = (ROOT / "deploy/nginx.conf").read_text().replace("127.0.0.11", f"127.0.0.1:{name_server_port}")
        site = site.replace("listen 8080", listen)
        for number, server in enumerate(replicas, start=1):
            site = site.replace(f"kobento-{number}:3000", f"kobento-{number}:{server.port}")
        main = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {temporary}\n{site} }}")
        process = subprocess.Popen([program, "-c", folder / "nginx.conf", "-e", folder / "error.log"])
        try:
            until((folder / "pid").exists)
            yield f"{'https' if https else 'http'}://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()
