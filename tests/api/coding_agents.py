"""Runs Codex CLI and Claude Code, with the settings in docs/agents.md, against a scripted model. It is no part of CI.

    npm install --prefix FOLDER @openai/codex @anthropic-ai/claude-code
    unshare -rnpf --mount-proc --kill-child python -m tests.api.coding_agents FOLDER/node_modules/.bin

Each is told to read a file. The model answers with the file's word only if the tool's result has brought it.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.api.scripted import ScriptedServer
from tests.support.checkpoints import END_TOKEN_ID, write_checkpoint

PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
KEY, WORD, THOUGHT, TASK = "sesame", "marzipan", "It is in the file.", "Which word is in note.txt?"
TEMPLATE = (
    "{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.reasoning_content }}{{ message.content }}{{ message.tool_calls or '' }}<|im_end|>{% endfor %}"
)


def codex(url, home):
    (home / ".codex").mkdir()
    config = re.search("```toml\n(.*?)```", PAGE, re.S)[1]
    (home / ".codex" / "config.toml").write_text(fitted(config, url))
    call = {"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}
    return ["codex", "exec", "--skip-git-repo-check", TASK], {"RANKGUARD_API_KEY": KEY}, call


def claude(url, home):
    variables = dict(re.findall(r"^export (\w+)=(.*)", fitted(PAGE, url).replace("$KEY", KEY), re.M))
    return ["claude", "-p", TASK], variables, {"name": "Read", "arguments": {"file_path": str(home / "note.txt")}}


def fitted(settings, url):
    """The tiny tokenizer needs several times as many tokens as a real one."""
    return settings.replace("http://127.0.0.1:8000", url).replace("32768", "200000")


def round_trip(agent, model, programs):
    settings = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    settings |= {"served_model_name": ("local",), "chat_template": TEMPLATE, "api_key": KEY}
    with tempfile.TemporaryDirectory() as folder, ScriptedServer(model, **settings) as server:
        home, service, prompts = Path(folder), server.service, []
        (home / "note.txt").write_text(WORD)
        command, variables, call = agent(server.url, home)
        service.max_model_len, submit = 200_000, service.submit

        def answer(requests):
            prompts.append(prompt := server.backend.model.vocabulary.decode(next(iter(requests)).tokens))
            said = f"<think>{THOUGHT}</think><tool_call>{json.dumps(call)}</tool_call>"
            if result := prompt.partition("<|im_start|>tool\n")[2]:
                said = f"The word is {WORD}." if WORD in result else f"The tool said: {result}"
            service.script = [*server.tokens(said), END_TOKEN_ID]
            submit(requests)

        service.submit = answer
        variables |= {"HOME": folder, "PATH": f"{programs}:/usr/local/bin:/usr/bin:/bin"}
        options = {"env": variables, "cwd": home, "stdin": subprocess.DEVNULL, "text": True, "timeout": 120}
        version = subprocess.check_output([command[0], "--version"], **options).strip()
        output = subprocess.check_output(command, **options)
    assert f"The word is {WORD}." in output, output
    first, second = prompts
    assert THOUGHT in second, "the reasoning did not come back"
    assert second.startswith(first), "the second turn would miss the prefix cache"
    print(f"{version}: passed")


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"Run it in a network namespace of its own.\n\n{__doc__}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as checkpoint:
        for each in (codex, claude):
            round_trip(each, write_checkpoint(checkpoint), Path(sys.argv[1]).resolve())
