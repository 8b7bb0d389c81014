"""The model families. Each module here is named after its `model_type`, and holds a `Config` called `Family`."""

import pkgutil
from importlib import import_module
from typing import Any

from rankguard.spec.checkpoint.config import Config, convert, unsupported
from rankguard.spec.model_shape import ModelShape


def families() -> dict[str, type[Config]]:
    return {name: import_module(f"{__name__}.{name}").Family for _, name, _ in pkgutil.iter_modules(__path__)}


def entries_read() -> set[str]:
    """Every entry of config.json that can have an effect."""
    return {"model_type", "architectures", "eos_token_id"}.union(*(f.__struct_fields__ for f in families().values()))


def read_shape(entries: dict[str, Any]) -> ModelShape:
    known, model_type, architectures = families(), str(entries.get("model_type")), entries.get("architectures")
    if model_type in known and architectures in (None, [], [known[model_type].architecture]):
        return convert(entries, known[model_type], "config.json").shape()
    named = ", ".join(map(str, architectures)) if isinstance(architectures, list) else architectures
    supported = ", ".join(family.architecture for family in known.values())
    raise unsupported(f"the architecture {named!r} with model_type {model_type!r}", supported)
