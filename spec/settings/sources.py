"""Gathers the settings from a config file, the flags and the environment, and checks them against each other."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rankguard.spec.errors import SetupError, suggestion
from rankguard.spec.settings.schema import API_KEY_VARIABLES, Settings
from rankguard.spec.settings.values import SETTINGS, TRUTHS, Written, flag_of
from rankguard.spec.settings.vllm_settings import HARMLESS_VALUES, IGNORED, REFUSED, is_switch

log = logging.getLogger("rankguard")

MAX_CONFIG_BYTES = 2**20
_SHORT_NAMES = {setting.extra["short"][1:]: name for name, setting in SETTINGS.items() if "short" in setting.extra}
KNOWN = SETTINGS.keys() | IGNORED.keys() | REFUSED.keys()
_SWITCHES = {name for name in KNOWN if (SETTINGS[name].is_switch if name in SETTINGS else is_switch(name))}
_TLS_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")


class Entry(NamedTuple):
    written: Written | None  # None leaves the default.
    where: str  # How an error names it.


def gather_settings(flags: dict[str, Written], config: str | None) -> Settings:
    """A flag wins over the file, and the file over the environment."""
    entries: dict[str, Entry] = {}
    for variable in API_KEY_VARIABLES:
        if variable in os.environ:
            entries.setdefault("api_key", Entry(os.environ[variable], variable))
    if config is not None:
        entries |= {name: entry for name, entry in _read_config(config).items() if entry.written is not None}
    entries |= {name: Entry(written, "MODEL" if name == "model" else flag_of(name)) for name, written in flags.items()}
    values: dict[str, Any] = {}
    for name, (written, where) in entries.items():
        assert written is not None
        if name in SETTINGS:
            values[name] = SETTINGS[name].parse(written, where)
        elif name in REFUSED and not _is_harmless(name, written):
            raise SetupError(f"{where} is a vLLM setting that rankguard lacks: {REFUSED[name]}")
    for name in values.keys() & {"model", "incident_dir", *_TLS_FILES}:
        values[name] = os.path.expanduser(values[name])  # noqa: PTH111 - Path would respell a model's name.
    settings = Settings(**values)
    _check_together(settings)
    for name in sorted(entries.keys() & IGNORED.keys()):
        log.warning("%s is ignored: %s", entries[name].where, IGNORED[name])
    return settings


def _is_harmless(name: str, written: Written) -> bool:
    word = written.strip().lower() if isinstance(written, str) else ""
    return TRUTHS.get(word) is False if is_switch(name) else word in HARMLESS_VALUES.get(name, "").split()


def _check_together(settings: Settings) -> None:
    ranks = settings.tensor_parallel_size
    if not settings.model:
        raise SetupError("no model was given: name it before the flags, or as `model` in the config file")
    if (fewest := settings.min_tensor_parallel_size) > ranks:
        raise SetupError(f"--min-tensor-parallel-size {fewest} is above --tensor-parallel-size {ranks}")
    if 0 < len(settings.device_ids) < ranks:
        raise SetupError(
            f"--device-ids names {len(settings.device_ids)} of the {ranks} that --tensor-parallel-size needs"
        )
    if settings.enable_auto_tool_choice and not settings.tool_call_parser:
        raise SetupError("--enable-auto-tool-choice needs --tool-call-parser")
    if settings.api_key and not (settings.api_key.isascii() and settings.api_key.isprintable()):
        raise SetupError("the API key must be printable ASCII, or no client could send it in a header")
    for name in _TLS_FILES:
        path = getattr(settings, name)
        if path and not settings.ssl_certfile:
            raise SetupError(f"{flag_of(name)} needs --ssl-certfile")
        if path and not os.access(path, os.R_OK):
            raise SetupError(f"{flag_of(name)}: cannot read {path!r}")


def _read_config(path: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise SetupError(f"{path} is over 1 MiB, which is too large for a config file")
        for name, entry in _entries(path, yaml.compose(content, yaml.SafeLoader)):
            if name in entries:
                raise SetupError(f"{entry.where} is set twice")
            entries[name] = entry
    except OSError as error:
        raise SetupError(f"--config: cannot read {path!r}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The parser quotes what it stumbled over, which may be the API key.
        problem = "" if b"key" in content.replace(b"\0", b"").lower() else f": {error.problem}"
        raise SetupError(f"{path}, line {line}: not valid YAML{problem}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not UTF-8 text") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    return entries


def _entries(path: str, root: yaml.Node | None) -> Iterator[tuple[str, Entry]]:
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold lines of the form `key: value`")
    for key, value in root.value:
        spelled = key.value.strip() if isinstance(key, yaml.ScalarNode) else "?"
        name = spelled.lower().lstrip("-").replace("-", "_")
        name = _SHORT_NAMES.get(name, name)
        line = f"{path}, line {key.start_mark.line + 1}"
        where = f"{line}: {spelled}"
        if name in KNOWN:
            yield name, Entry(_written(value, where), where)
        elif name.startswith("no_") and name[3:] in _SWITCHES:
            is_set = SETTINGS["standby"].parse(_written(value, where) or "", where)
            yield name[3:], Entry(str(not is_set), where)
        else:
            near = suggestion(name.replace("_", "-"), [flag_of(known)[2:] for known in SETTINGS])
            raise SetupError(f"{line}: unknown key {spelled!r:.80}{near}")


def _written(node: yaml.Node, where: str) -> Written | None:
    """Scalars stay text, as after a flag, or YAML would turn a revision such as 0123456 into a number."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else str(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else "" for item in node.value]
    try:
        mapping: dict[str, Any] = yaml.SafeLoader("").construct_document(node)
    except ValueError:
        raise SetupError(f"{where} holds a malformed number or date") from None
    return mapping
