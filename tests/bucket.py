"""A stand-in for Google Cloud Storage on this machine, with as much of its API as we reach."""

import base64
import contextlib
import email
import hashlib
import http.server
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        url, files = urlsplit(self.path), self.server.files
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = unquote(url.path.partition("/o/")[2]) or query.get("name", "")
        with self.server.lock:
            if url.path.startswith("/batch/"):
                paths = re.findall(r"DELETE \S+/o/([^\s?]+)", body.decode())
                [files.pop(unquote(path), None) for path in paths]
                parts = "".join("--b\nHTTP/1.1 204 No Content\n" for _ in paths) + "--b--"
                return self.reply(
                    200, parts.encode(), {"Content-Type": "multipart/mixed; boundary=b"}
                )
            if "/b/unpaid" in url.path:
                return self.reply(402, {"error": {"code": 402, "message": "Billing is off"}})
            if "/storage/v1/b/" not in url.path:
                return self.reply(404, {})
            if (wanted := query.get("ifGenerationMatch")) and wanted != files.get(name, (b"", "0"))[
                1
            ]:
                return self.reply(412, {})
            if url.path.startswith("/upload/"):
                return self.upload(name, query, body)
            if not name:
                return self.reply(200, self.listing(query))
            name, _, target = name.partition("/rewriteTo/b/bucket/o/")
            if name not in files:
                return self.reply(404, {"error": {"code": 404, "message": "No such object"}})
            if target:
                return self.reply(
                    200, {"done": True, "resource": self.keep(target, files[name][0])}
                )
            if self.command == "DELETE":
                del files[name]
                return self.reply(204, b"")
            if query.get("alt") != "media":
                return self.reply(200, self.facts(name))
            return self.download(*files[name], query)

    do_GET = do_POST = do_PUT = do_DELETE = do_CONNECT = serve

    def upload(self, name, query, body):
        if query.get("uploadType") == "multipart":
            kind = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            facts = json.loads(email.message_from_bytes(kind + body).get_payload(0).get_payload())
            mark = body.split(None, 1)[0]
            name, body = facts["name"], re.split(rb"\r?\n\r?\n", body.split(mark)[2], maxsplit=1)[1]
            body = body[: -2 if b"\r\n" in mark else -1]
        elif query.get("uploadType") == "resumable":
            name = name or json.loads(body)["name"]
            place = f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o?name={name}&upload_id=1"
            return self.reply(200, {}, {"Location": place})
        return self.reply(200, self.keep(name, body))

    def download(self, content, generation, query):
        if query.get("ifGenerationNotMatch") == generation:
            return self.reply(304, b"")
        headers = {"x-goog-generation": generation, "x-goog-metageneration": "1"}
        if not (part := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, content, headers)
        size = len(content)
        first, end = (
            (int(part[1]), min(int(part[2] or size) + 1, size))
            if part[1]
            else (max(size - int(part[2]), 0), size)
        )
        headers["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        return self.reply(206, content[first:end], headers)

    def listing(self, query):
        prefix, start = query.get("prefix", ""), query.get("startOffset", "")
        names = [x for x in sorted(self.server.files) if x.startswith(prefix) and x >= start]
        names = [x for x in names if x < query.get("endOffset", "\uffff")]
        below = {
            x: x[: x.index("/", len(prefix)) + 1]
            for x in names
            if "delimiter" in query and "/" in x[len(prefix) :]
        }
        items = [self.facts(x) for x in names if x not in below]
        return {
            "kind": "storage#objects",
            "name": "bucket",
            "items": items,
            "prefixes": sorted(set(below.values())),
        }

    def keep(self, name, content):
        self.server.files[name] = content, str(next(self.server.generations))
        return self.facts(name)

    def facts(self, name):
        content, generation = self.server.files[name]
        digests = {"md5Hash": hashlib.md5(content), "crc32c": google_crc32c.Checksum(content)}
        facts = {key: base64.b64encode(x.digest()).decode() for key, x in digests.items()}
        facts |= dict.fromkeys(["updated", "timeCreated"], "2020-01-01T00:00:00.000Z")
        facts |= {"kind": "storage#object", "bucket": "bucket", "name": name, "metageneration": "1"}
        return facts | {"size": str(len(content)), "generation": generation}

    def reply(self, code, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(code)
        usual = {"Content-Type": "application/json", "Content-Length": len(content)}
        for key, value in (usual | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """Gives gs://bucket's files, and an environment in which no client looks anywhere else."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.generations, server.lock = {}, itertools.count(1), threading.Lock()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://{(host := f'127.0.0.1:{server.server_port}')}"
    urls = "STORAGE_EMULATOR_HOST TENSORSTORE_GCS_HTTP_URL CLOUD_STORAGE_EMULATOR_ENDPOINT"
    environment = dict.fromkeys([*urls.split(), "http_proxy", "https_proxy", "HTTPS_PROXY"], url)
    environment |= {f"GCE_METADATA_{part}": host for part in ("HOST", "IP", "ROOT")}
    environment |= {"no_proxy": "127.0.0.1,localhost", "NO_GCE_CHECK": "true", "EPATH_USE_TF": "0"}
    environment |= {"FSSPEC_GCS_TOKEN": "anon", "FSSPEC_GS_TOKEN": "anon"}
    environment |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    environment |= {"GOOGLE_APPLICATION_CREDENTIALS": "", "CLOUDSDK_CONFIG": "/nonexistent"}
    try:
        yield server.files, environment
    finally:
        server.shutdown()
