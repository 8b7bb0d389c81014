"""The key, TLS, CORS, request ids, and the routes that operators use."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from rankguard import __version__
from rankguard.api.http.app import server_options
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from tests.api.scripted import ScriptedServer

KEY = "sesame-é"
BEARER = {"authorization": f"Bearer {KEY}".encode()}


@pytest.fixture(scope="module")
def guarded(plain_model):
    with ScriptedServer(plain_model, api_key=KEY, enable_chaos=True, allowed_origins=("https://a.example",)) as server:
        yield server


def test_the_key_guards_every_documented_route_but_five(guarded, caplog):
    paths = guarded.http.get("/openapi.json", headers=BEARER).json()["paths"]
    unguarded = set()
    for path, operations in (paths | {"/unknown": ["get"], "/health/../status": ["get"]}).items():
        for method in operations:
            assert guarded.http.request(method, path, headers=BEARER).status_code not in (401, 405, 500)
            if guarded.http.request(method, path).status_code != 401:
                unguarded.add(path)
    assert unguarded == {"/", "/health", "/live", "/metrics", "/dashboard"}
    assert KEY not in caplog.text


@pytest.mark.parametrize("value", ["Bearer", "Bearer sesame", f"Bearer {KEY}x", f"Basic {KEY}", KEY])
def test_a_wrong_key_is_401_and_is_not_repeated(guarded, value):
    response = guarded.http.get("/status", headers={"authorization": value.encode()})
    assert (response.status_code, response.json()["error"]["code"]) == (401, 401)
    assert "sesame" not in response.text


def test_an_unknown_route_is_told_the_known_ones(scripted):
    response = scripted.http.post("/v1/embeddings")
    message = response.json()["error"]["message"]
    assert response.status_code == 404 and "no route /v1/embeddings" in message and "POST /v1/completions" in message


def test_the_scheme_may_be_spelled_loosely(guarded):
    assert guarded.http.get("/status", headers={"authorization": f"bearer  {KEY}".encode()}).status_code == 200


def test_cors_answers_a_preflight_without_the_key_and_marks_errors_too(guarded):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return guarded.http.options("/v1/completions", headers={"origin": origin} | asked)

    assert preflight("https://a.example").headers["access-control-allow-origin"] == "https://a.example"
    assert "access-control-allow-origin" not in preflight("https://b.example").headers
    refused = guarded.http.post("/v1/completions", headers={"origin": "https://a.example"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://a.example")


def test_request_ids(scripted):
    def ids(headers, **fields):
        response = scripted.http.post("/v1/completions", json={"prompt": "a"} | fields, headers=headers)
        return response.headers["x-request-id"], response.json()["id"]

    assert ids({"x-request-id": 'mine"1'}) == ('mine"1', 'cmpl-mine"1')
    assert ids({}, request_id="a\r\nb")[1] == "cmpl-a\r\nb"
    made = [ids(headers) for headers in ({}, {}, {"x-request-id": "x" * 999}, {"x-request-id": b"\xff"})]
    assert len(set(made)) == 4 and all(body == f"cmpl-{header}" and len(header) == 32 for header, body in made)
    assert scripted.http.get("/unknown").headers["x-request-id"]


def test_chaos_needs_its_flag_and_a_known_fault(scripted, guarded):
    assert scripted.http.post("/chaos", json={"fault": "kill"}).status_code == 404
    for body, field in (({"fault": "melt"}, "fault"), ({"fault": "kill", "rnak": 1}, "rnak"), ({}, "fault")):
        assert guarded.http.post("/chaos", json=body, headers=BEARER).json()["error"]["param"] == field
    assert guarded.http.post("/chaos", json={"fault": "kill", "rank": 1}, headers=BEARER).status_code == 200
    assert [(fault.fault, fault.rank) for fault in guarded.service.faults] == [("kill", 1)]
    assert scripted.service.faults == []


@pytest.mark.parametrize(
    ("state", "status"), [("starting", 503), ("serving", 200), ("recovering", 200), ("failed", 503), ("draining", 503)]
)
def test_health_follows_the_state_and_live_does_not(scripted, state, status):
    scripted.service.state = state
    assert (scripted.http.get("/health").status_code, scripted.http.get("/live").status_code) == (status, 200)


def test_before_the_model_is_loaded(plain_model):
    with ScriptedServer(plain_model, loaded=False) as server:
        server.service.state = "starting"
        for path in ("/live", "/status", "/metrics", "/dashboard"):
            assert server.http.get(path).status_code == 200
        assert server.http.get("/version").json() == {"version": __version__}
        for response in (server.http.post("/v1/completions", json={"prompt": "a"}), server.http.get("/v1/models")):
            assert response.status_code == 503 and response.headers["retry-after"]


def test_tokenize_and_detokenize_undo_each_other_beyond_the_context(scripted):
    text = "<|im_start|>世界 " * 1000
    counted = scripted.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert counted["count"] == len(counted["tokens"]) == len(counted["token_strs"]) > counted["max_model_len"]
    assert scripted.http.post("/detokenize", json={"tokens": counted["tokens"]}).json() == {"prompt": text}
    assert scripted.http.post("/detokenize", json={"tokens": [530]}).json()["error"]["param"] == "tokens"
    assert scripted.http.post("/tokenize", json={}).status_code == 400


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not installed")
def test_tls(plain_model, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with ScriptedServer(plain_model, ssl_certfile=certificate, ssl_keyfile=key) as server:
        server.say("secret")
        url, trust = f"https://127.0.0.1:{server.port}/v1/completions", ssl.create_default_context(cafile=certificate)
        assert httpx.post(url, json={"prompt": "a"}, verify=trust).json()["choices"][0]["text"] == "secret"
        with pytest.raises(httpx.TransportError):
            server.http.get("/live")
    for wrong in (
        Settings(ssl_keyfile=key),
        Settings(ssl_certfile=certificate),
        Settings(ssl_certfile=certificate, ssl_keyfile=key + ".missing"),
        Settings(ssl_certfile=certificate, ssl_keyfile=key, ssl_ca_certs=key),
    ):
        with pytest.raises(SetupError, match="--ssl-"):
            server_options(wrong)
