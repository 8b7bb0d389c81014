"""The ASGI application, and how uvicorn should run it."""

import ssl
from typing import Any

from starlette.exceptions import HTTPException
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from rankguard.api.generation.backend import Backend
from rankguard.api.http.access import Access
from rankguard.api.http.guards import Guards
from rankguard.api.http.openapi import Operation
from rankguard.api.http.routes import Routes
from rankguard.api.http.sites import Cors, Sites
from rankguard.api.relay import WATCH_PATH
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import HttpSettings, Settings
from rankguard.supervisor.telemetry.traces import Traces


def create_app(settings: Settings, backend: Backend, traces: Traces | None = None) -> ASGIApp:
    access = Access(logs_requests=settings.enable_log_requests, traces=traces)
    routes = Routes(settings, backend, access)
    return guarded_app(settings, routes.operations(), access, Route(WATCH_PATH, routes.watch))


def guarded_app(
    settings: HttpSettings, operations: list[Operation], access: Access, watch: Route | None = None
) -> ASGIApp:
    """`watch` is a replica's heartbeat route. Only gateways use it, so a 404 does not list it."""

    async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
        offered = ", ".join(f"{each.method} {each.path.replace(':path', '')}" for each in operations)
        raise HTTPException(404, f"there is no route {scope['path'][:100]}; this server has {offered}")

    routes = [Route(each.path, each.handler, methods=[each.method]) for each in operations]
    routes += [watch] if watch else []
    access.know_paths(route.path for route in routes)
    sites = Sites(settings)
    guards = Guards(Router(routes, default=not_found), settings.api_key, sites, access, is_replica=watch is not None)
    layers = Cors(guards, settings, sites)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # The layers change only headers, so a gateway saves time by sending each chunk past them.
        scope["send_body"] = send
        await layers(scope, receive, send)

    return app


def server_options(settings: HttpSettings) -> dict[str, Any]:
    """Keyword arguments of uvicorn.Config. Raises SetupError for TLS files that cannot be used."""
    _check_tls(settings)
    return {
        "ssl_certfile": settings.ssl_certfile,
        "ssl_keyfile": settings.ssl_keyfile,
        "ssl_ca_certs": settings.ssl_ca_certs,
        "timeout_keep_alive": settings.idle_timeout,
    }


def _check_tls(settings: HttpSettings) -> None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile or settings.ssl_ca_certs:
            raise SetupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        files = f"--ssl-certfile {settings.ssl_certfile} with --ssl-keyfile {settings.ssl_keyfile}"
        raise SetupError(f"cannot use {files}: {error.strerror}") from None
    if settings.ssl_ca_certs:
        try:
            context.load_verify_locations(settings.ssl_ca_certs)
        except OSError as error:
            raise SetupError(f"cannot use --ssl-ca-certs {settings.ssl_ca_certs}: {error.strerror}") from None
