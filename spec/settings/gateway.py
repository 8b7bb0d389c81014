"""The settings of `rankguard gateway`."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import HttpSettings, Seconds, about
from rankguard.spec.settings.sources import check_http, gather_entries, parse_entries
from rankguard.spec.settings.values import Written, server_url, settings_of

REPLICA_KEY_VARIABLE = "RANKGUARD_REPLICA_API_KEY"


class GatewaySettings(HttpSettings, frozen=True, kw_only=True):
    replica: Annotated[
        tuple[str, ...],
        about("The replicas' URLs. A host name stands for all its addresses.", unset="required", adds_up=True),
    ] = ()
    replica_api_key: Annotated[
        str | None,
        about("The key that the replicas ask for.", unset=f"${REPLICA_KEY_VARIABLE}, else the first --api-key"),
    ] = None
    replica_timeout: Annotated[
        float, Meta(ge=0.5, le=10**7), about("Seconds of silence after which a replica is down.")
    ] = 1.5
    recovery_timeout: Annotated[Seconds, about("Seconds that a request waits for a replica.")] = 600.0


GATEWAY_SETTINGS = settings_of(GatewaySettings)


def gather_gateway_settings(flags: dict[str, Written], config: str | None) -> GatewaySettings:
    problems: list[str] = []
    entries = gather_entries(flags, config, GATEWAY_SETTINGS, {"replica_api_key": [REPLICA_KEY_VARIABLE]}, problems)
    settings = GatewaySettings(**parse_entries(entries, GATEWAY_SETTINGS, problems))
    if not settings.replica:
        raise SetupError("no replica was given: name their URLs after --replica, or as `replica` in the config file")
    key = settings.replica_api_key or next(iter(settings.api_key), None)
    check_http(settings, key)
    return replace(settings, replica=tuple(dict.fromkeys(map(server_url, settings.replica))), replica_api_key=key)
