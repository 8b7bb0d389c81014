"""All that version 0.1.0 made public still works. Additions pass; a removal or a new name fails.

released/ holds what that version had and wrote. names.json lists what `observed` saw of it, and the settings that it
accepted. A release may add to these files, and nothing is ever taken out.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rankguard
from rankguard.cli.main import main
from tests.api.scripted import events_of
from tests.support.checkpoints import quantization_config
from tests.support.server import COMMAND, Server, wait_until
from tests.support.shapes import QWEN_1_5B, QWEN_32B_AWQ, QWEN_72B, write_config

FOLDER = Path(__file__).parent / "released"
RELEASED = json.loads((FOLDER / "names.json").read_text())
TYPES = {int: "number", float: "number", str: "string", bool: "boolean"}
KEY = "sesame"
USER = [{"role": "user", "content": "hi"}]
TOOLS = [{"function": {"name": "f"}}]


def missing(released, now):
    assert released
    return sorted(set(released) - set(now))


def fields(value, path=""):
    """The path of each field in some JSON, alone and with its type."""
    if isinstance(value, dict):
        return {name for key, inner in value.items() for name in {f"{path}.{key}"} | fields(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {name for inner in value for name in fields(inner, f"{path}[]")}
    return set() if value is None else {f"{path}: {TYPES[type(value)]}"}


def schema_fields(schema, document, path=""):
    """The path of each field that a schema allows, and each of its named values."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    names = {f"{path}={value}" for value in schema.get("enum", ())}
    for key, inner in schema.get("properties", {}).items():
        names |= {f"{path}.{key}"} | schema_fields(inner, document, f"{path}.{key}")
    for inner in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        names |= schema_fields(inner, document, path)
    return names


def flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split()[1:], "--help"])
    heads = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    return {flag.split()[0] for head in heads for flag in head.split(", ")}


def run(*arguments, **environment):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def observe_requests(client):
    document = client.get("/openapi.json").json()
    seen = {"routes": set()}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if client.request(method, path.replace("{model}", "tiny")).status_code in (200, 400):
                seen["routes"].add(f"{method.upper()} {path}")
            if body := operation.get("requestBody"):
                seen[f"request {path}"] = schema_fields(body["content"]["application/json"]["schema"], document)
    shared = {"temperature": 0, "return_token_ids": True}
    completion = {"prompt": "a", "echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"300": 100}}
    chat = {"messages": USER, "logprobs": True, "top_logprobs": 1, "tools": TOOLS, "tool_choice": TOOLS[0]}
    for path, body in {"/v1/completions": completion | shared, "/v1/chat/completions": chat | shared}.items():
        seen[f"answer {path}"] = fields(client.post(path, json=body).json())
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        seen[f"stream {path}"] = fields(events_of(client.post(path, json=streamed)))
    for path, body in {"/tokenize": {"prompt": "a", "return_token_strs": True}, "/detokenize": {"tokens": [5]}}.items():
        seen[f"answer {path}"] = fields(client.post(path, json=body).json())
    for path in ("/v1/models", "/version"):
        seen[f"answer {path}"] = fields(client.get(path).json())
    return seen | {"error": fields(client.post("/v1/completions", json={}).json())}


def observe_faults(server, incidents):
    """Kills a rank under a stream, plays the timeline, and takes a device away, which fills the rest of /status."""
    server.wait_for_standby()
    stream = server.stream([5], 1000)
    stream.wait_for_tokens(1)
    server.chaos("kill", rank=1)
    [incident] = server.incidents_after(0)
    assert (incident["cause"], incident["rank"], len(stream.finish())) == ("exited", 1, 1000)

    def complete_file():
        files = [json.loads(path.read_text()) for path in incidents.glob("incident-*-1.json")]
        return next((file for file in files if file["incident"]["recovery"]), None)

    seen = {"incident file": wait_until(complete_file), "answer /status": fields(server.wait_for_standby())}
    for variable, command, *arguments in (
        ("RANKGUARD_API_KEY", "status"),
        ("VLLM_API_KEY", "bench", "--input-len", 4, "--output-len", 4),
        ("RANKGUARD_API_KEY", "chaos", FOLDER / "crash-burst.yaml", "--concurrency", 1, "--output-len", 16),
    ):
        output = run(*COMMAND, command, *arguments, "--url", server.url, "--json", **{variable: KEY})
        seen[f"output of {command}"] = fields(json.loads(output))
    server.chaos("device_lost", rank=1)
    status = server.wait_for_status(lambda status: status["set_aside"] and status["state"] == "serving")
    seen["answer /status"] |= fields(status)
    seen["metrics"] = {
        f"{family.type} {sample.name}{label}"
        for family in text_string_to_metric_families(server.client.get("/metrics").text)
        for sample in family.samples
        for label in ("", *(f"{{{name}}}" for name in sample.labels))
    }
    return seen


@pytest.fixture(scope="module")
def observed(tiny_model, tmp_path_factory):
    incidents = tmp_path_factory.mktemp("incidents")
    settings = "-tp", 2, "--api-key", KEY, "--served-model-name", "tiny", "--enable-chaos", "--incident-dir", incidents
    with Server(tiny_model, *settings) as server:
        return observe_requests(server.client) | observe_faults(server, incidents)


@pytest.mark.slow
@pytest.mark.parametrize("part", RELEASED["served"])
def test_routes_fields_faults_and_metrics(observed, part):
    assert missing(RELEASED["served"][part], observed[part]) == []


@pytest.mark.slow
def test_an_incident_file_has_all_that_version_1_had(observed):
    old, new = json.loads((FOLDER / "incident.json").read_text()), observed["incident file"]
    assert missing(fields(old), fields(new)) == []
    assert missing(*([moment["event"] for moment in file["timeline"]] for file in (old, new))) == []
    assert new["version"] == old["version"] == 1


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_and_their_flags(command, capsys):
    assert missing(RELEASED["flags"][command], flags(command, capsys)) == []


def plan(model, *arguments):
    return main(["plan", model, "--device-memory", "45GiB", *map(str, arguments)])


@pytest.mark.slow
def test_every_setting_works_as_a_flag_and_as_a_key_of_a_config_file(tmp_path, monkeypatch):
    def works(setting):
        arguments = [word for key, value in setting.items() for word in (f"--{key}", value) if word is not True]
        Path("config.yaml").write_text(json.dumps(setting))
        model = setting.get("model", "model")
        return plan(model, *arguments) == plan(model, "--config", "config.yaml") == 0

    monkeypatch.chdir(tmp_path)
    write_config(Path("model"), QWEN_1_5B)
    for method in ("awq", "gptq"):
        write_config(Path(method), QWEN_32B_AWQ | {"quantization_config": quantization_config(method, 128)})
    Path("file").touch()
    assert [setting for setting in RELEASED["settings"] if not works(setting)] == []


@pytest.mark.parametrize(
    ("name", "config"),
    [("smollm2", QWEN_1_5B), ("qwen2.5-32b-awq-a100", QWEN_32B_AWQ), ("qwen2.5-72b-8xl40", QWEN_72B)],
)
def test_launch_files(name, config, tmp_path, capsys):
    assert plan(write_config(tmp_path, config), "--config", FOLDER / f"{name}.yaml", "--json") == 0
    assert missing(RELEASED["output of plan"][name], fields(json.loads(capsys.readouterr().out))) == []


@pytest.mark.parametrize("variable", RELEASED["key variables"])
def test_the_variables_of_the_key_are_read(variable, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(variable, "")
    assert plan(write_config(tmp_path, QWEN_1_5B)) == 2
    assert variable in capsys.readouterr().err


@pytest.mark.slow
def test_the_bfloat16_command_and_its_variable():
    output = run(sys.executable, "-P", "-m", "rankguard.kernels.cpu.bfloat16", RANKGUARD_CPU_BFLOAT16="off")
    assert re.fullmatch("AVX-512 BF16 is not used: (RANKGUARD_CPU_BFLOAT16 is off|this chip lacks it)\n", output)


def test_the_python_surface():
    assert missing(RELEASED["python"], [name for name in rankguard.__all__ if hasattr(rankguard, name)]) == []
