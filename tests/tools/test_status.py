import json
import re

import msgspec
import pytest
from rich.console import Console

from rankguard.cli import status as command
from rankguard.gateway.status import GatewayStatus
from rankguard.supervisor.telemetry.status import Status
from rankguard.tools import terminal
from tests.support.server import wait_until
from tests.tools.support import (
    assert_refused,
    closed_port,
    degraded_status,
    gateway_status,
    incident,
    lost_host_status,
    quiet_faults_status,
    rankguard,
    serving,
    status_body,
)


def test_it_shows_the_ranks_and_a_real_incident(server):
    known = len(server.status()["incidents"])
    server.chaos("error", rank=2)
    server.complete([5, 6, 7], 8)
    wait_until(lambda: len(server.status()["incidents"]) > known)
    status = json.loads(rankguard("status", "--url", server.url, "--json").stdout)
    shown = rankguard("status", "--url", server.url)
    assert shown.returncode == 0
    assert shown.stdout.startswith("serving: 3 of 3 ranks")
    assert all(f" {rank['pid']} " in shown.stdout for rank in status["ranks"])
    newest = status["incidents"][-1]
    details = rankguard("status", "--url", server.url, "--incident", newest["id"]).stdout
    assert "error, rank 2" in details
    assert newest["stack"].strip() and newest["stack"] in details


def test_the_servers_text_stays_text():
    with serving(lambda *_: (200, degraded_status("[/red]:smile:\x1b[2J"))) as url:
        table, details = rankguard("status", "--url", url), rankguard("status", "--url", url, "--incident", 1)
    assert "2 of 3 ranks (degraded)" in table.stdout
    assert table.stdout.count(r"[/red]:smile:\x1b[2J") == 5
    assert details.stdout.count(r"[/red]:smile:\x1b[2J") == 2


def test_a_server_that_cannot_serve_is_exit_1():
    with serving(lambda *_: (200, status_body(state="failed", reason="no room", ranks=[], standby="warming"))) as url:
        result = rankguard("status", "--url", url)
    assert result.returncode == 1
    assert result.stdout.startswith("failed: 0 of 2 ranks, standby none") and "no room" in result.stdout


def test_it_names_the_model_and_says_what_clients_lost():
    with serving(lambda *_: (200, lost_host_status())) as url:
        table, details = rankguard("status", "--url", url), rankguard("status", "--url", url, "--incident", 1)
    words = " ".join(table.stdout.split())
    for expected in ("org/big-model", "3 failed, 12 refused", "grew from 1 rank to 2"):
        assert expected in words
    assert "7.00 s 4.00 s 3 12 host_lost, resized (incident 1)" in words and words.count("7.00 s") == 1
    assert "The outage of incident 1 lasted 4.00 s: 3 requests failed, 12 refused." in details.stdout
    assert "waited up to 7.00 s.\n3 requests failed: 'req-1', 'req-2'" in details.stdout


@pytest.fixture
def at_80_columns(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "console", lambda: Console(width=80, markup=False, emoji=False))

    def shown(body):
        if "replicas" in body:
            command._print_gateway(msgspec.convert(body, GatewayStatus))
        else:
            command._print_status(msgspec.convert(body, Status))
        return capsys.readouterr().out

    return shown


def test_damaged_weights_are_told_even_once_their_incident_has_left_the_table():
    damaged = incident(cause="corrupt", damaged_since=incident()["time"] - 61, requests_resumed=1, tokens_recomputed=1)
    body = status_body(incidents=[damaged, *(incident(id=id) for id in range(2, 13))], requests_running=1)
    with serving(lambda *_: (200, body)) as url:
        table, details = (
            rankguard("status", "--url", url, *more, env={"TZ": "UTC"}) for more in ([], ["--incident=1"])
        )
    for shown in (table.stdout, details.stdout):
        assert shown.count("may be wrong") == 1 and "Answers since Jan 15 07:58:59 may be wrong" in shown
    assert "1 request running" in table.stdout and "1 request resumed, 1 token recomputed" in details.stdout


def test_quiet_faults_are_named(at_80_columns, capsys):
    words = " ".join(at_80_columns(quiet_faults_status()).split())
    assert "Rank 1 takes 2.4 times as long" in words and "Rank 0 takes" not in words
    for expected in (": wrong arithmetic.", ": a damaged cache.", "Incident 1 was a cut between node-a and node-b."):
        assert expected in words
    errors = "5 corrected ECC errors, 1 uncorrected ECC error, Xid 48"
    for expected in ("61 C 1980 MHz nothing amiss", "92 C 840 MHz throttled by thermal", errors, "last read 19"):
        assert expected in words
    status = msgspec.convert(quiet_faults_status(), Status)
    for each in status.incidents:
        command._print_incident(each, status)
    details = capsys.readouterr().out
    assert "stalled, a cut between node-a and node-b" in details and f"Its GPU: {errors}" in details
    assert details.count("The group serves on") == 1 and "Not recovered" not in details


def test_a_gateway_shows_its_replicas_moves_and_losses_as_text():
    with serving(lambda *_: (200, gateway_status("[/red]\x1b[2J"))) as url:
        words = " ".join(rankguard("status", "--url", url).stdout.split())
    for expected in (
        "2 http://10.24.3.118:8000 serving 1 1.2.3 0123456789abcdef",
        "4 1.62 s from http://10.24.3.117",
        "5.00 s 22 refused 503",
    ):
        assert expected in words
    assert words.index("117:8000 down") < words.index("org/big-model") < words.index("118:8000 serving")
    assert words.count(r"[/red]\x1b[2J") == 5


@pytest.mark.parametrize(("body", "times"), [(lost_host_status(), 6), (gateway_status(), 2)])
def test_no_time_or_figure_breaks_or_is_cut_on_a_narrow_terminal(at_80_columns, body, times):
    shown = at_80_columns(body)
    assert len(re.findall(r"Jan 1\d \d\d:\d\d:\d\d", shown)) == times
    assert not re.search(r"\d\.\d\d(?! s)\s|…", shown)
    assert all(url.rstrip(",").endswith(":8000") for url in re.findall(r"http\S*", shown))


def test_the_key_comes_from_a_flag_or_the_environment():
    def respond(path, body, headers):
        return (200, status_body()) if headers["Authorization"] == "Bearer sesame" else (401, {})

    with serving(respond) as url:
        assert_refused(rankguard("status", "--url", url), "--api-key")
        assert rankguard("status", "--url", url, env={"RANKGUARD_API_KEY": "sesame\r\n"}).returncode == 0
        assert rankguard("status", "--url", url, env={"VLLM_API_KEY": "sesame"}).returncode == 0
        assert rankguard("status", "--url", url, "--api-key=sesame", env={"RANKGUARD_API_KEY": "x"}).returncode == 0


def test_no_server_or_another_kind_is_one_line():
    with closed_port() as url:
        assert_refused(rankguard("status", "--url", url), "no answer", url)
    with serving(lambda *_: (200, [b"<html>\n</html>"])) as url:
        assert_refused(rankguard("status", "--url", url), "unexpected answer")
