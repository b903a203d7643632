"""The page's routes. All lie under a secret path, and an image is asked for by its row number, never by a name."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from libnbl.annotation.session import Answer, Session
from libnbl.errors import InputError
from libnbl.labelling.access import HEADERS, is_from_the_page, is_own_connection

_SIDES = {"small": 320, "large": 1600}
_MOST_ROWS = 1000


class _Answer(BaseModel):
    label: str
    status: str = Field(max_length=100)


class _Change(BaseModel):
    row: int
    old: _Answer
    new: _Answer


class _Sync(BaseModel):
    """Changes to save, and the rows whose present answers the page wants to know."""

    changes: list[_Change] = Field([], max_length=_MOST_ROWS)
    rows: list[int] = Field([], max_length=_MOST_ROWS)
    add_class: str | None = None
    remove_class: str | None = None


def make_app(session: Session, secret: str, port: int) -> FastAPI:
    app, base = FastAPI(openapi_url=None, redirect_slashes=False), f"/{secret}"
    collection = session.collection

    @app.middleware("http")
    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        first, slash, rest = request.scope["path"].removeprefix("/").partition("/")
        response: Response = PlainTextResponse("Open the address that nbl label printed.", 403)
        if is_from_the_page(request.headers):
            if secrets.compare_digest(first.encode(errors="replace"), secret.encode()) and slash:
                response = await call_next(request)
            # The user's own browser needs no secret, so the bare address and an old tab's address both work.
            elif not rest and (slash or not first) and request.method == "GET" and request.client:
                response = RedirectResponse(f"{base}/") if is_own_connection(request.client, port) else response
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def explain(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    def checked(row: int) -> int:
        if not 0 <= row < len(collection.data.rows):
            raise HTTPException(404, "there is no such row")
        return row

    @app.post(f"{base}/batch")
    def batch() -> dict[str, Any]:
        found = session.batch()
        return {"questions": found and [asdict(each) | {"answer": each.answer._asdict()} for each in found]}

    @app.post(f"{base}/sync")
    def sync(asked: _Sync) -> dict[str, Any]:
        if asked.add_class:
            session.add_class(asked.add_class)
        if asked.remove_class:
            session.remove_class(asked.remove_class)
        changes = [(checked(each.row), Answer(**dict(each.old)), Answer(**dict(each.new))) for each in asked.changes]
        stale = session.save(changes) if changes else []
        return asdict(session.status()) | {
            "stale": stale,
            "answers": {row: each._asdict() for row, each in session.answers(list(map(checked, asked.rows))).items()},
            "standing": asdict(session.standing) | {"suspects": None},
            "table": collection.file.path.name,
            "command": collection.run_command,
        }

    @app.get(f"{base}/image/{{row:int}}/{{size}}")
    def image(row: int, size: Literal["small", "large"]) -> Response:
        if not (content := session.picture(checked(row), _SIDES[size])):
            raise HTTPException(404, "the image has changed, or cannot be read")
        return Response(content, media_type="image/jpeg")

    app.mount(base, StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app
