"""All that the routes work with: the engine's service, and what the checkpoint says about text."""

import random
from dataclasses import dataclass
from pathlib import Path

from rankguard.api.errors import BadField
from rankguard.api.query import PositiveCount, SamplingDefaults
from rankguard.api.structured.grammar import GrammarCompiler
from rankguard.api.text.parsers.formats import Formats, formats_of
from rankguard.api.text.template import ChatTemplates, read_templates
from rankguard.api.text.tokenizer import Vocabulary, read_tokenizer, read_tokenizer_config, special_tokens
from rankguard.api.values import convert
from rankguard.api.work import Workers
from rankguard.scheduler.request import RequestError
from rankguard.spec.checkpoint.reader import Checkpoint
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.interface import Service


@dataclass(kw_only=True)
class GenerationConfig(SamplingDefaults):
    max_new_tokens: PositiveCount | None = None


@dataclass(frozen=True)
class Model:
    settings: Settings
    names: tuple[str, ...]
    vocabulary: Vocabulary
    templates: ChatTemplates
    formats: Formats
    defaults: GenerationConfig
    end_token_ids: frozenset[int]
    grammars: GrammarCompiler
    seeds: random.Random  # For requests that bring none.

    def check_name(self, name: str) -> None:
        if name and name not in self.names:
            raise BadField("model", f"`{name}` does not exist; this server has {', '.join(self.names)}", status=404)


class Backend:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._model: Model | None = None
        self.workers = Workers("text", 4, large_above=2**18)  # A job's size is the bytes that it reads or writes.

    def load(self, settings: Settings, checkpoint: Checkpoint) -> None:
        """Blocks. Raises SetupError."""
        folder = Path(checkpoint.folder)
        config = read_tokenizer_config(folder)
        tokenizer = read_tokenizer(folder, config, required=settings.load_format != "dummy")
        formats = formats_of(settings)
        vocabulary = Vocabulary(tokenizer, checkpoint.shape.vocab, formats.markers)
        ends = {*checkpoint.end_token_ids, tokenizer.token_to_id(special_tokens(config).get("eos_token", ""))}
        end_token_ids = frozenset(token for token in ends if token is not None and 0 <= token < vocabulary.size)
        try:
            defaults = convert(checkpoint.generation, GenerationConfig)
        except BadField as error:
            raise SetupError(f"the generation config has a wrong {error}") from None
        self._model = Model(
            settings=settings,
            names=settings.served_model_name or (settings.model,),
            vocabulary=vocabulary,
            templates=read_templates(folder, config, settings.chat_template, formats.calls),
            formats=formats,
            defaults=defaults,
            end_token_ids=end_token_ids,
            grammars=GrammarCompiler(vocabulary, end_token_ids),
            seeds=random.Random(settings.seed),
        )

    @property
    def model(self) -> Model:
        if self._model is None or self.service.state == "starting":
            raise RequestError(503, "the server is starting", retry=True)
        return self._model
