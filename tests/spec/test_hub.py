"""Downloads, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from rankguard.api.generation.backend import Backend
from rankguard.api.query import Conversation, TemplateOptions, Turn
from rankguard.api.text.parsers import hermes
from rankguard.api.text.template import read_templates
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from tests.support.checkpoints import write_checkpoint

COMMIT = "ab" * 20


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.paths.append(path)
        if "org/gated" in path:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif "org/tiny" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            if (content := files.get(unquote(path).partition("/resolve/")[2].partition("/")[2])) is None:
                self.answer(404, b"", self.server.absent)
            else:
                self.answer(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})
        elif "/tree/" in path and not self.server.has_lists:
            self.answer(404, b"", self.server.absent)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.answer(200, json.dumps(tree).encode(), {})
        elif path.endswith(("/main", COMMIT)):
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode(), {})
        else:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "source", shard_size="1MB")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"consolidated.safetensors": b"x"}
        server.paths, server.has_lists, server.absent = [], True, {"X-Error-Code": "EntryNotFound"}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(model="org/tiny", weights=True, **settings):
    return {
        file.name for file in Path(open_checkpoint(Settings(model=model, **settings), weights=weights).folder).iterdir()
    }


def test_each_use_downloads_only_what_it_needs_and_only_once(hub):
    assert files_of(weights=False) == {"config.json", "generation_config.json"}
    assert {
        name for name in files_of(load_format="dummy") if name.startswith("tokenizer") or name.endswith("tensors")
    } == {
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert files_of() == hub.files.keys() - {"consolidated.safetensors"}
    hub.paths.clear()
    assert files_of() == hub.files.keys() - {"consolidated.safetensors"}
    assert hub.paths == []


def cache_singly(*names):
    """As transformers fills the cache, with no list of the model's files."""
    for name in names:
        hf_hub_download("org/tiny", name)


TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize("cached", ["the tokenizer", "all but the defaults", "all but a shard"])
def test_a_cache_that_another_program_began_is_completed_at_its_commit(hub, cached):
    everything = hub.files.keys() - {"consolidated.safetensors"}
    shard = min(name for name in everything if name.endswith(".safetensors"))
    left_out = {"all but the defaults": {"generation_config.json"}, "all but a shard": {shard}}
    cache_singly(*everything - left_out.get(cached, everything - {*TOKENIZER_FILES}))
    hub.paths.clear()
    assert files_of() == everything
    assert all(COMMIT in path for path in hub.paths)
    hub.paths.clear()
    assert files_of() == everything
    assert hub.paths == []


def test_offline_such_a_cache_is_used_as_it_is_and_what_it_lacks_is_named(hub, monkeypatch, caplog):
    cache_singly(*TOKENIZER_FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.paths.clear()
    assert files_of(load_format="dummy") == {*TOKENIZER_FILES}
    assert "the cache lacks its generation_config.json" in caplog.text
    with pytest.raises(SetupError, match=r"the cache lacks its model\.safetensors, and the Hub is out of reach"):
        files_of()
    assert hub.paths == []


def test_with_no_network_such_a_cache_is_used_as_it_is(hub, monkeypatch, caplog):
    cache_singly(*TOKENIZER_FILES)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client asks for the list again and again, for 23 s.
    hub.shutdown()
    hub.server_close()
    assert files_of(load_format="dummy") == {*TOKENIZER_FILES}
    assert "the cache lacks its generation_config.json" in caplog.text


@pytest.mark.parametrize("absent", [{}, {"X-Error-Code": "EntryNotFound"}], ids=["bare", "with a code"])
@pytest.mark.parametrize("cached", [[], TOKENIZER_FILES], ids=["empty", "begun"])
def test_a_mirror_with_no_list_of_files_serves_them_by_name(hub, monkeypatch, caplog, absent, cached):
    hub.has_lists, hub.absent = False, absent
    del hub.files["generation_config.json"]
    cache_singly(*cached)
    assert files_of() == hub.files.keys() - {"consolidated.safetensors"}
    assert any("/tree/" in path for path in hub.paths)
    assert "the cache lacks" not in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_of() == hub.files.keys() - {"consolidated.safetensors"}


@pytest.mark.parametrize("has_lists", [True, False])
def test_a_named_chat_template_is_downloaded_and_used(hub, has_lists):
    hub.has_lists = has_lists
    hub.files["additional_chat_templates/tool_use.jinja"] = b"Use {{ tools[0].name }}."
    assert "additional_chat_templates" not in files_of(weights=False)
    folder = Path(open_checkpoint(Settings(model="org/tiny"), weights=True).folder)
    chat = Conversation([Turn("user", "hi")], TemplateOptions(tools=[{"name": "f"}]))
    assert read_templates(folder, {}, Settings(model=str(folder)), hermes.Calls).render(chat) == "Use f."


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    with pytest.raises(SetupError, match="mish"):
        files_of(hf_overrides={"hidden_act": "mish"})
    assert not [path for path in hub.paths if path.endswith(".safetensors")]


def test_a_model_with_no_tokenizer_is_refused_before_its_weights_are_fetched(hub):
    del hub.files["tokenizer.json"]
    settings = Settings(model="org/tiny")
    with pytest.raises(SetupError, match=r"the model has no tokenizer\.json"):
        open_checkpoint(settings, weights=True, before_download=partial(Backend(None).load, settings))
    assert not [path for path in hub.paths if path.endswith(".safetensors")]


def test_shards_with_no_index_are_fetched_and_an_adapter_is_named(hub, caplog):
    del hub.files["model.safetensors.index.json"]
    hub.files["adapter_config.json"] = b"{}"
    assert files_of() == hub.files.keys() - {"consolidated.safetensors", "adapter_config.json"}
    assert "(adapter_config.json) is not applied" in caplog.text


@pytest.mark.parametrize("weights", [False, True])
def test_an_adapter_with_no_model_is_named(hub, weights):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    with pytest.raises(SetupError, match="org/tiny is an adapter"):
        files_of(weights=weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "org/absent"}, "'org/absent': there is no such folder, and no such model"),
        ({"model": "org/gated"}, "it is gated"),
        ({"model": "./no/such/folder"}, "neither a folder nor a Hugging Face model id"),
        ({"revision": "v9"}, "it has no revision 'v9'"),
    ],
)
def test_a_wrong_model_is_one_line(hub, settings, message):
    with pytest.raises(SetupError, match=message) as caught:
        files_of(**settings)
    assert "\n" not in str(caught.value)


def test_no_network_is_one_line(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match=r"^cannot get the model 'org/tiny': .*download failed: .*refused$"):
        files_of()
