"""`rankguard gateway`: stands in front of replicas, and moves their streams when one dies or leaves."""

import argparse
import gc
import logging
import socket

import uvloop

from rankguard.cli.listening import listen, url_of, watch_signals
from rankguard.cli.options import add_flags, given_flags
from rankguard.gateway.server import serve_gateway
from rankguard.spec.settings.gateway import GATEWAY_SETTINGS, GatewaySettings, gather_gateway_settings
from rankguard.supervisor.telemetry.log import LOG

logger = logging.getLogger("rankguard")


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, GATEWAY_SETTINGS)


def run(args: argparse.Namespace) -> int:
    settings = gather_gateway_settings(given_flags(args, GATEWAY_SETTINGS), args.config)
    LOG.configure(settings)
    with listen(settings) as listener:
        uvloop.run(_serve(settings, listener))
    return 0


async def _serve(settings: GatewaySettings, listener: socket.socket) -> None:
    stop, hurry = watch_signals()
    gc.freeze()  # Full collections would otherwise walk everything imported, between two tokens.
    logger.info("the gateway is serving on %s", url_of(settings, listener))
    await serve_gateway(settings, listener, stop, hurry)
