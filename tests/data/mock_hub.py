"""A Hugging Face Hub of dataset repositories, served from local directories on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")


def compute_hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(url.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if match := _FILE.fullmatch(path):
            repository, revision, name = match.groups()
            action = "resolve"
        elif match := _API.fullmatch(path):
            repository, action, revision, name = match.groups()
        else:
            return self.send_error_code("RepoNotFound")
        if not (self.server.root / repository).is_dir():
            return self.send_error_code("RepoNotFound")
        commits = {
            compute_hash(str(directory).encode()): directory
            for directory in (self.server.root / repository).iterdir()
        }
        revision = revision or "main"
        commit = next((key for key in commits if revision in (key, commits[key].name)), None)
        if commit is None:
            return self.send_error_code("RevisionNotFound")
        directory = commits[commit]
        if action == "paths-info":
            paths = [directory / name for name in urllib.parse.parse_qs(body)["paths"]]
            return self.send_entries(directory, [path for path in paths if path.exists()])
        if action in (None, "revision"):
            return self.send_body(json.dumps({"id": repository, "sha": commit}).encode())
        if not (directory / name).exists():
            return self.send_error_code("EntryNotFound", {"X-Repo-Commit": commit})
        if action == "tree":
            pattern = "**/*" if "recursive=true" in url.query.lower() else "*"
            return self.send_entries(directory, (directory / name).glob(pattern))
        content = (directory / name).read_bytes()
        self.send_body(content, {"X-Repo-Commit": commit, "ETag": f'"{compute_hash(content)}"'})

    do_HEAD = do_POST = do_GET

    def send_entries(self, directory, paths):
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": path.relative_to(directory).as_posix(),
                "size": path.stat().st_size,
                "oid": compute_hash(str(path).encode()),
            }
            for path in paths
        ]
        self.send_body(json.dumps(entries).encode())

    def send_error_code(self, code, headers=None):
        self.send_body(b"{}", {"X-Error-Code": code} | (headers or {}), 404)

    def send_body(self, content, headers=None, status=200):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_hub(root):
    """Yields the port of a Hub whose files are in root/ORG/NAME/REVISION/."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
