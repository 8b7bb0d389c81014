"""The docs' tables against the code."""

import re
from pathlib import Path

from rankguard.api import limits
from rankguard.api.anthropic.schemas import MessagesRequest
from rankguard.api.openai.responses.schemas import ResponsesRequest
from rankguard.api.openai.schemas import REFUSED_FIELDS, ChatRequest, CompletionRequest
from rankguard.api.query import Options
from rankguard.spec.settings import vllm_settings
from rankguard.spec.settings.schema import Settings

DOCS = Path(__file__).parents[2] / "docs"
FIELDS = {*ChatRequest.__dataclass_fields__, *CompletionRequest.__dataclass_fields__}


def rows(page, heading):
    section = re.split(r"\n#+ ", (DOCS / page).read_text().partition(f"# {heading}\n")[2])[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"][2:]


def names_under(heading):
    """Each name in the table's first column, with what the second says of it."""
    return {
        name.removeprefix("--").replace("-", "_"): said
        for names, said in rows("switching-from-vllm.md", heading)
        for name in re.findall("`(.+?)`", names)
    }


def test_the_tables_of_flags():
    assert names_under("Supported flags").keys() == set(Settings.__struct_fields__)
    assert names_under("Ignored flags") == vllm_settings.IGNORED
    assert names_under("Refused flags") == vllm_settings.REFUSED


def test_the_tables_of_fields(scripted):
    assert names_under("Supported fields").keys() == FIELDS
    assert names_under("Refused fields").keys() == REFUSED_FIELDS.keys()
    ignored = dict.fromkeys(names_under("Ignored fields"), "anything")
    assert ignored and scripted.http.post("/v1/completions", json={"prompt": "a"} | ignored).status_code == 200


def test_the_api_page_has_every_route_field_and_limit(scripted):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    documented = {route for row in rows("api.md", "Routes") for route in re.findall("`(.+?)`", row[0])}
    assert documented == {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    page = (DOCS / "api.md").read_text()
    assert [field for field in FIELDS if not re.search(f'[`"]{field}[`":]', page)] == []
    stated = [float(limit.replace(",", "")) for _, limit in rows("api.md", "Limits") if limit[0].isdigit()]
    assert sorted(stated) == sorted(value for name, value in vars(limits).items() if name.isupper())


def test_the_agents_page_has_every_field():
    for heading, kind in [("Responses", ResponsesRequest), ("Messages", MessagesRequest)]:
        documented = {name for names, _ in rows("agents.md", heading) for name in re.findall("`(.+?)`", names)}
        shared = {*Options.__dataclass_fields__, "model", "chat_template_kwargs"}
        assert kind.__dataclass_fields__.keys() - shared - documented == set()
