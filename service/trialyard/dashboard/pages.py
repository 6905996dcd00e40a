"""Serves the dashboard's files. Their path holds their digest, so a browser asks for each only once."""

import hashlib
from functools import cache
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

# With Trusted Types and no policy, the browser itself refuses to turn any string into markup or code.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}
_MEDIA_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FOLDER = Path(__file__).with_name("static")


@cache
def _files() -> tuple[str, dict[str, bytes]]:
    """Return the digest of all static files, and their contents by path."""
    paths = sorted(path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    files = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
    return hashlib.blake2s(repr(files).encode(), digest_size=6).hexdigest(), files


@cache
def _index_page() -> str:
    digest, files = _files()
    # Without preloading, the browser would need a round trip for each level of imports.
    modules = (name for name in files if name.endswith((".js", ".mjs")) and name != "theme.js")
    preloads = "".join(f'<link rel="modulepreload" href="static/{name}" />' for name in modules)
    page = (_FOLDER / "index.html").read_text(encoding="utf-8").replace("</head>", f"{preloads}</head>")
    return page.replace('"static/', f'"static/{digest}/')


async def _send_index(request: Request) -> Response:
    return Response(_index_page(), headers=_HEADERS | {"Cache-Control": "no-cache"}, media_type="text/html")


async def _send_file(request: Request) -> Response:
    (digest, files), name = _files(), request.path_params["name"]
    if name not in files:
        raise HTTPException(404)
    # During an upgrade, another release may have sent the page.
    caching = "max-age=31536000, immutable" if request.path_params["digest"] == digest else "no-store"
    return Response(
        files[name], headers=_HEADERS | {"Cache-Control": caching}, media_type=_MEDIA_TYPES[Path(name).suffix]
    )


def install(app: FastAPI) -> None:
    app.add_route("/static/{digest}/{name:path}", _send_file, include_in_schema=False)
    # FastAPI's own /docs would run a CDN's script in this origin.
    for path in ("/", "/docs"):
        app.add_route(path, _send_index, include_in_schema=False)
