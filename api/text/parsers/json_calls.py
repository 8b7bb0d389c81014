"""What the formats share that write a call as one JSON object, with its name and its arguments."""

import ast
import re
from abc import abstractmethod
from contextlib import suppress

import msgspec

from rankguard.api.query import ANY_OBJECT, Function, ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers.calls import CallParser, dumps, is_held_to_schema, repeated

_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class JsonCallParser(CallParser):
    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._gap = ""  # What lies before a possible call, and is content if there is none.
        self._object = JsonObject()

    @abstractmethod
    def _is_call(self, name: str, has_arguments: bool) -> bool: ...

    @abstractmethod
    def _read_after_call(self, text: str) -> str: ...

    def _read_object(self, text: str) -> str:
        found = self._object
        for place, character in enumerate(text):
            if not found.add(character):
                self._end_object()
                return text[place:]
            if found.depth == 0:
                self._end_object()
                return text[place + 1 :]
            if character == "{" and found.openings == 2 and not found.in_string and not found.is_call:
                head = _HEAD.fullmatch("".join(found.text))
                if head is not None and self._try_call(loads(head[1]), "{", True):
                    self._read = self._read_arguments
                    return text[place + 1 :]
        return ""

    def _read_arguments(self, text: str) -> str:
        end = 0
        while end < len(text) and self._object.depth > 1 and self._object.add(text[end]):
            end += 1
        if end < len(text):
            self._read = self._read_object
        self._add_arguments(text[:end])
        return text[end:]

    def _end_object(self) -> None:
        if not self._object.is_call and isinstance(call := _loose_object("".join(self._object.text)), dict):
            if isinstance(function := call.get("function"), dict | str):  # As the tools are listed.
                call = function if isinstance(function, dict) else {"name": function} | call
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = loads(arguments)
            if isinstance(arguments, dict):
                given = "arguments" in call or "parameters" in call
                self._try_call(call.get("name"), dumps(arguments), given)
        if self._object.is_call:
            self._gap, self._object, self._read = "", JsonObject(), self._read_after_call
        else:
            self._give_up()

    def _try_call(self, name: object, arguments: str, has_arguments: bool) -> bool:
        if isinstance(name, str) and self._is_call(name, has_arguments):
            self._object.is_call = True
            self._start_call(name)
            self._add_arguments(arguments)
        return self._object.is_call

    def _give_up(self) -> None:
        self._say(self._gap + "".join(self._object.text))
        self._gap, self._object, self._read = "", JsonObject(), self._read_text

    def _held(self) -> str:
        unfinished = "" if self._object.is_call else self._gap + "".join(self._object.text)
        return unfinished if unfinished.strip(" \n;") or not self.count else ""


class MarkedCallParser(JsonCallParser):
    """A call follows a marker, anywhere in the answer."""

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._open = Scanner(self.OPENINGS)

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        return True

    def _read_text(self, text: str) -> str:
        content, opened, rest = self._open.feed(text)
        self._say(content)
        if opened:
            self._gap, self._read = opened, self._read_after_opening
        return rest

    def _read_after_opening(self, text: str) -> str:
        return self._read_gap(text)

    def _read_gap(self, text: str) -> str:
        rest = self._past_space(text)
        if rest.startswith("{"):
            self._read = self._read_object
        elif rest:
            self._give_up()
        return rest

    def _past_space(self, text: str) -> str:
        rest = text.lstrip(" \t\r\n")
        self._gap += text.removesuffix(rest)
        return rest

    def _held(self) -> str:
        return self._open.flush() + super()._held()


class ListCallParser(MarkedCallParser):
    """A list of calls follows a marker."""

    def _read_after_opening(self, text: str) -> str:
        rest = self._past_space(text)
        if rest.startswith("["):
            self._gap, self._read = self._gap + "[", self._read_gap
            return rest[1:]
        return self._read_without_list(rest) if rest else ""

    def _read_without_list(self, text: str) -> str:
        return self._read_gap(text)

    def _read_after_call(self, text: str) -> str:
        if not (rest := text.lstrip()):
            return ""
        self._read = self._read_gap if rest[0] == "," else self._read_text
        return rest[1:] if rest[0] in ",]" else rest


def json_arguments(rules: Rules, function: Function, tools: ToolUse) -> str:
    return rules.arguments(function) if is_held_to_schema(function, tools) else rules.json(ANY_OBJECT)


def json_list(rules: Rules, tools: ToolUse) -> str:
    return f'" "? "[" {repeated(json_call(rules, tools, "arguments"), ", ", tools)} "]"'


def json_call(rules: Rules, tools: ToolUse, key: str, written: str = "") -> str:
    """The grammar of one call, whose arguments are under `key`, after its start `written`."""
    options = []
    for function in tools.functions:
        head = f'{{"name": {literal(function.name)}, "{key}": '.removeprefix(written)
        options.append(f'{literal(head)} {json_arguments(rules, function, tools)} "}}"')
    return rules.rule("call", " | ".join(options))


class JsonObject:
    """Follows strings and brackets, which is enough to know where an object ends."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.depth = 0
        self.openings = 0
        self.in_string = False
        self.is_call = False  # Its name is out.
        self._escaped = False

    def add(self, character: str) -> bool:
        """False for the start of a tag, which means that the model left its braces open."""
        if character == "<" and not self.in_string:
            return False
        self.text.append(character)
        if self.in_string:
            self.in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self.in_string = True
        elif character in "{[":
            self.depth += 1
            self.openings += 1
        elif character in "}]":
            self.depth -= 1
        return True

    def extend(self, text: str) -> tuple[int, bool]:
        """How much of `text` belongs to the object, and whether it ends there."""
        for place, character in enumerate(text):
            belongs = self.add(character)
            if not belongs or self.depth == 0:
                return place + belongs, True
        return len(text), False


def loads(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _loose_object(text: str) -> object:
    """Models copy the examples in their templates: Qwen2.5's had double braces, and Hermes 2's single quotes."""
    if text.startswith("{{"):
        text = text[1:-1]
    if (found := loads(text)) is None and text.startswith("{'"):
        with suppress(SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
            return msgspec.json.decode(msgspec.json.encode(ast.literal_eval(text)))
    return found
