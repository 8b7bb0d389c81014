"""A request's tools as the flat list of functions that a model knows."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.openai.responses.schemas import ChosenTools, FunctionTool, ResponsesRequest, ResponseTool
from rankguard.api.query import Function, InputGrammar, ToolUse, template_tool, tool_use
from rankguard.api.structured.free_text import parameters_for
from rankguard.api.work import stop_if_abandoned

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
TOOL_SEARCH = "tool_search"

_CALL_TYPES: dict[str, CallType] = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}
# OpenAI would run these itself. Codex offers them unasked beside its own tools, and works without them.
_HOSTED = ("web_search", TOOL_SEARCH, "image_generation")


class Callee(NamedTuple):
    """A tool as its client knows it."""

    call_type: CallType
    name: str
    namespace: str | None = None


class Functions:
    """The tools by the model's names for them. A name gets the prefix `namespace__` only if it is not unique."""

    def __init__(self, body: ResponsesRequest) -> None:
        self.kept = list(filter(_is_run_by_client, body.tools))
        self._about: dict[str, str] = {}  # Each namespace's description.
        found = self._read(body.tools, "tools")
        for item in body.items:
            if item.type in ("additional_tools", "tool_search_output") and isinstance(item.tools, list):
                found |= self._read(item.tools, "input")  # A later definition replaces an earlier one.
                _check_count(len(found), "input")
        if not found and body.tool_choice != "none":
            for given in body.tools:
                if given.type.startswith(_HOSTED) and given.type != TOOL_SEARCH:
                    raise BadField("tools", f"this server cannot run `{given.type}`; offer a function in its place")
        uses = Counter(name for _, name in found)
        self._tools: dict[str, FunctionTool] = {}
        self.callees: dict[str, Callee] = {}  # This and `_tools` are keyed by the model's name for the tool.
        for (namespace, own_name), tool in found.items():
            name = f"{namespace}__{own_name}" if namespace and uses[own_name] > 1 else own_name
            if self._tools.setdefault(name, tool) is not tool:
                raise BadField("tools", f"two functions are named `{name}`")
            self.callees[name] = Callee(_CALL_TYPES[tool.type], own_name, namespace)
        self._models_names = {(each.namespace, each.name): name for name, each in self.callees.items()}

    def name_of(self, namespace: str | None, name: str) -> str:
        return self._models_names.get((namespace or None, name), name)

    def names_in(self, tools: list[ResponseTool]) -> list[str]:
        return [self.name_of(*key) for key in self._read(tools, "input")]

    def for_template(self) -> list[dict[str, Any]]:
        """Templates know no namespaces, so a namespace's description follows that of its first function."""
        members: dict[str | None, list[str]] = {}
        for name, callee in self.callees.items():
            members.setdefault(callee.namespace, []).append(name)
        listed = []
        for name, tool in self._tools.items():
            namespace, description = self.callees[name].namespace, tool.description
            if (about := self._about.get(namespace or "")) and members[namespace][0] == name:
                description = f"{description or ''}\n\nAbout {', '.join(members[namespace])}: {about}".lstrip()
            listed.append(template_tool(name, description, _parameters_of(tool)))
        return listed

    def input_grammars(self) -> dict[str, InputGrammar]:
        grammars = {name: grammar for name, tool in self._tools.items() if (grammar := _grammar_of(tool))}
        if sum(len(each.definition.encode()) for each in grammars.values()) > limits.MAX_GRAMMAR_BYTES:
            raise BadField("tools", f"their grammars have more than {limits.MAX_GRAMMAR_BYTES} bytes")
        return grammars

    def tool_use(self, body: ResponsesRequest) -> ToolUse | None:
        choice, parallel = body.tool_choice, body.parallel_tool_calls
        functions = [Function(name, _parameters_of(tool), tool.strict) for name, tool in self._tools.items()]
        if not isinstance(choice, ChosenTools):
            return None if choice == "none" else tool_use(functions, choice, None, parallel)
        if choice.type != "allowed_tools":
            return tool_use(functions, "named", self.name_of(choice.namespace, choice.name or ""), parallel)
        allowed = {self.name_of(each.namespace, each.name or "") for each in choice.tools or ()}
        if unknown := allowed - self._tools.keys():
            raise BadField("tool_choice", f"`{min(unknown)}` is not among the tools")
        # Only a grammar keeps the model from calling the other tools, and a strict function turns the grammar on.
        functions = [Function(each.name, each.parameters, True) for each in functions if each.name in allowed]
        return tool_use(functions, choice.mode or "auto", None, parallel)

    def _read(self, tools: list[ResponseTool], field: str) -> dict[tuple[str | None, str], FunctionTool]:
        stop_if_abandoned()
        members = list(self._flattened(tools))
        _check_count(len(members), field)
        found: dict[tuple[str | None, str], FunctionTool] = {}
        for namespace, tool in members:
            if tool.type not in _CALL_TYPES:
                raise BadField(field, f"the type `{tool.type}` is not supported: give a `function` or a `custom` tool")
            if not (name := TOOL_SEARCH if tool.type == TOOL_SEARCH else tool.name):
                raise BadField(field, "a function has no `name`, which on this route stands beside its `type`")
            if max(len(name), len(namespace or "")) > limits.MAX_TOOL_NAME_CHARACTERS:
                raise BadField(field, f"a name has more than {limits.MAX_TOOL_NAME_CHARACTERS} characters")
            if found.setdefault((namespace, name), tool) is not tool:
                raise BadField(field, f"two functions are named `{name}`")
        return found

    def _flattened(self, tools: list[ResponseTool]) -> Iterator[tuple[str | None, FunctionTool]]:
        for given in filter(_is_run_by_client, tools):
            if given.type != "namespace":
                yield None, given
                continue
            if given.name and given.description:
                self._about[given.name] = given.description
            yield from ((given.name or None, tool) for tool in given.tools or ())


def _is_run_by_client(tool: ResponseTool) -> bool:
    return not tool.type.startswith(_HOSTED) or (tool.type, tool.execution) == (TOOL_SEARCH, "client")


def _parameters_of(tool: FunctionTool) -> dict[str, Any] | None:
    return parameters_for(_grammar_of(tool)) if tool.type == "custom" else tool.parameters


def _grammar_of(tool: FunctionTool) -> InputGrammar | None:
    if tool.type != "custom" or tool.format is None or tool.format.type == "text":
        return None
    if tool.format.syntax is None or tool.format.definition is None:
        raise BadField("tools", "a `format` of the type `grammar` needs a `syntax` and a `definition`")
    return InputGrammar(tool.format.syntax, tool.format.definition)


def _check_count(count: int, field: str) -> None:
    if count > limits.MAX_TOOLS:
        raise BadField(field, f"a request may have no more than {limits.MAX_TOOLS} functions")
