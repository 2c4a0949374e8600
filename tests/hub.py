"""As much of the Hugging Face Hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import RepoFile


def listing(names):
    """What `list_repo_tree` gives for a repo with these files."""
    return [RepoFile(path=name, size=1, oid="") for name in names]


@contextlib.contextmanager
def mock_hub(folder, may_finish=None, refused=None, sent=None):
    """Every repo has the folder's files as they are at the time. Gives its URL.

    The weights stop halfway until `may_finish` is set. `refused` maps a file's name to a status and an error code.
    A file that is refused by the time that it may finish breaks off there.
    Each file's name is put into the queue `sent` once its first half is.
    """

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
            ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            commit = hashlib.sha1(repr(ids).encode()).hexdigest()
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            info = {"id": "any/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            path = urlsplit(self.path).path
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = files[name] if "/resolve/" in path else json.dumps(tree if "/tree/" in path else info).encode()
            usual = 404 if f"/tree/{commit}" in path else 200  # as some mirrors, it lists only branches
            status, code = (refused or {}).get(name, (usual, ""))
            self.send_response(status)
            headers = {"content-length": len(body), "etag": ids.get(name), "x-repo-commit": commit}
            for header in (headers | {"x-error-code": code}).items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2])
            if sent and "/resolve/" in self.path:
                sent.put(self.path.rpartition("/")[2])
            if may_finish and self.path.endswith(".safetensors"):
                may_finish.wait(120)
            if self.path.rpartition("/")[2] in (refused or {}):
                return
            with contextlib.suppress(ConnectionError):  # the client may have been stopped
                self.wfile.write(body[len(body) // 2 :])

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            if may_finish:
                may_finish.set()
            server.shutdown()
