"""A request's tools as the flat list of functions that a model knows."""

from collections import Counter

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.openai.responses.schemas import ChosenTools, FunctionTool, ResponsesRequest, ResponseTool
from rankguard.api.query import Function, ToolUse, tool_use

# OpenAI would run these itself. Codex offers them unasked, and works without them.
_LEFT_OUT = ("web_search", "tool_search", "image_generation")


class Functions:
    """One in a namespace goes by its own name, or by `namespace__name` if another has that too."""

    def __init__(self, tools: list[ResponseTool]) -> None:
        self.kept = [tool for tool in tools if not tool.type.startswith(_LEFT_OUT)]
        found: list[tuple[str | None, FunctionTool]] = []
        for given in self.kept:
            if given.type == "namespace":
                found += [(given.name, tool) for tool in given.tools or ()]
            else:
                found.append((None, given))
        if len(found) > limits.MAX_TOOLS:
            raise BadField("tools", f"hold more than {limits.MAX_TOOLS} functions")
        uses = Counter(tool.name for _, tool in found)
        self.by_name: dict[str, FunctionTool] = {}
        self.namespaced: dict[str, tuple[str, str]] = {}  # The client's namespace and name, by the model's name.
        for namespace, tool in found:
            if tool.type != "function":
                raise BadField("tools", f"the type `{tool.type}` is not supported: give a tool of the type `function`")
            if not tool.name:
                raise BadField("tools", "a function has no `name`, which on this route stands beside its `type`")
            if max(len(tool.name), len(namespace or "")) > limits.MAX_TOOL_NAME_CHARACTERS:
                raise BadField("tools", f"a name has more than {limits.MAX_TOOL_NAME_CHARACTERS} characters")
            name = f"{namespace}__{tool.name}" if namespace and uses[tool.name] > 1 else tool.name
            if self.by_name.setdefault(name, tool) is not tool:
                raise BadField("tools", f"two functions are named `{name}`")
            if namespace:
                self.namespaced[name] = namespace, tool.name
        self._models_names = {pair: name for name, pair in self.namespaced.items()}

    def name_of(self, namespace: str | None, name: str) -> str:
        return self._models_names.get((namespace or "", name), name)

    def tool_use(self, body: ResponsesRequest) -> ToolUse | None:
        choice, parallel = body.tool_choice, body.parallel_tool_calls
        functions = [Function(name, tool.parameters, tool.strict) for name, tool in self.by_name.items()]
        if not isinstance(choice, ChosenTools):
            return None if choice == "none" else tool_use(functions, choice, None, parallel)
        if choice.type == "function":
            return tool_use(functions, "named", self.name_of(choice.namespace, choice.name or ""), parallel)
        allowed = {self.name_of(each.namespace, each.name or "") for each in choice.tools or ()}
        if unknown := allowed - self.by_name.keys():
            raise BadField("tool_choice", f"`{min(unknown)}` is not among the tools")
        # Only a grammar can keep the model from the others, and a strict function brings one.
        functions = [Function(each.name, each.parameters, True) for each in functions if each.name in allowed]
        return tool_use(functions, choice.mode or "auto", None, parallel)
