"""A hub on loopback that pages its lists and redirects large files to a second server, as the real one does."""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 3


@dataclass
class Seen:
    on_hub: bool
    path: str
    token: str | None
    range: str | None


@dataclass
class Answer:
    status: int
    headers: dict[str, str]  # a value of several lines is sent as several headers
    body: bytes = b""
    cut: int | None = None  # the body ends here, though its length promised more
    stall: threading.Event | None = None  # and the connection stays open until this is set


def is_large(path: str) -> bool:
    return path.endswith((".gguf", ".safetensors"))


def xet_hash(data: bytes) -> str:
    """A stand-in of the right form."""
    return hashlib.blake2s(data).hexdigest()


def entry(path: str, data: bytes) -> dict[str, Any]:
    result = {"type": "file", "path": path, "size": len(data)}
    result["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if is_large(path):
        result["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        result["xetHash"] = xet_hash(data)
    return result


class MockHub:
    """Serves `files` as the repository owner/name. `tamper` may change or replace each answer."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.seen: list[Seen] = []
        self.tamper: Callable[[Seen, Answer], Answer | None] = lambda *_: None
        self.servers = [self.start(on_hub) for on_hub in (True, False)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)

    def start(self, on_hub: bool) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                seen = Seen(on_hub, self.path, self.headers["Authorization"], self.headers["Range"])
                hub.seen.append(seen)
                answer = hub.answer(seen)
                answer = hub.tamper(seen, answer) or answer
                self.send_response(answer.status)
                for name, value in (answer.headers | {"Content-Length": str(len(answer.body))}).items():
                    for line in value.split("\n"):
                        self.send_header(name, line)
                self.end_headers()
                self.wfile.write(answer.body[: answer.cut])
                if answer.stall:
                    answer.stall.wait(60)

            def log_message(self, *_: Any) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def close(self) -> None:
        for server in self.servers:
            server.shutdown()
            server.server_close()

    @property
    def commit(self) -> str:
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def answer(self, seen: Seen) -> Answer:
        commit = self.commit
        url = urlsplit(seen.path)
        path = unquote(url.path)
        if "/owner/old-name/" in path:
            return Answer(307, {"Location": seen.path.replace("old-name", "name")})
        if path == "/api/models/owner/name/revision/main":
            return Answer(200, {}, json.dumps({"sha": commit}).encode())
        if path == f"/api/models/owner/name/tree/{commit}":
            start = int(parse_qs(url.query).get("cursor", ["0"])[0])
            page = [entry(*file) for file in list(self.files.items())[start : start + PAGE]]
            link = {"Link": f'<{self.url}{path}?recursive=true&cursor={start + PAGE}>; rel="next"'}
            return Answer(200, link if start + PAGE < len(self.files) else {}, json.dumps(page).encode())
        cached = f"/api/resolve-cache/models/owner/name/{commit}/"
        name = path.removeprefix(f"/owner/name/resolve/{commit}/").removeprefix(cached)
        if name not in self.files:
            return Answer(401, {"X-Error-Message": "Invalid username or password."})
        if seen.on_hub and is_large(name):
            return Answer(302, {"Location": f"{self.storage_url}{quote(path)}?Signature={len(self.seen)}"}, b"Found")
        if seen.on_hub and not path.startswith(cached):
            return Answer(307, {"Location": quote(cached + name)}, b"Temporary Redirect")
        data = self.files[name]
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", seen.range or ""):
            first = int(match[1])
            part = data[first : int(match[2] or len(data)) + 1]
            return Answer(206, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}, part)
        return Answer(200, {}, data)

    def downloads(self) -> list[Seen]:
        """The requests for large files."""
        return [seen for seen in self.seen if not seen.on_hub]
