"""The server's and the gateway's pages for people. Each is put together as one file, which loads only `/status`."""

from importlib.resources import files
from string import Template
from typing import Literal

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from rankguard.api.http.openapi import Operation

Subject = Literal["server", "gateway"]
SCRIPTS = {"server": ("parts.js", "plot.js", "server.js"), "gateway": ("parts.js", "gateway.js")}


def page_of(subject: Subject) -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    script = "\n".join(map(read, SCRIPTS[subject]))
    return Template(read("frame.html")).substitute(
        noun=subject, style=read("style.css"), content=read(f"{subject}.html"), script=script
    )


def dashboard_operations(subject: Subject) -> list[Operation]:
    page = page_of(subject)  # Read the files now, since an upgrade may replace them under a running process.

    async def dashboard(request: Request) -> Response:
        return HTMLResponse(page)

    async def home(request: Request) -> Response:
        return RedirectResponse("dashboard")  # A relative path also works under a proxy's prefix.

    return [
        Operation("GET", "/dashboard", dashboard, "A page for people."),
        Operation("GET", "/", home, "Leads to the dashboard."),
    ]
