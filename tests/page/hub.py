"""As much of the Hugging Face Hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "1" * 40


@contextlib.contextmanager
def mock_hub(folder, may_finish):
    """Every repo has the folder's files. The weights stop halfway until `may_finish` is set. Gives its URL."""
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
    info = {"id": "any/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = urlsplit(self.path).path
            name = path.rpartition("/")[2]
            body = files[name] if "/resolve/" in path else json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(404 if f"/tree/{COMMIT}" in path else 200)  # as some mirrors, it lists only branches
            for header in {"content-length": len(body), "etag": ids.get(name), "x-repo-commit": COMMIT}.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2])
            if self.path.endswith(".safetensors"):
                may_finish.wait(120)
            self.wfile.write(body[len(body) // 2 :])

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            may_finish.set()
            server.shutdown()
