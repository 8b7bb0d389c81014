import json

from tests.support.server import wait_until
from tests.tools.support import (
    assert_refused,
    closed_port,
    degraded_status,
    lost_host_status,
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
    for expected in ("org/big-model", "3 failed, 12 refused", "7.00 s 3", "10.00 s 0 serving on 2 of 4 ranks"):
        assert expected in words
    assert "waited up to 7.00 s.\n3 requests failed: 'req-1', 'req-2'" in details.stdout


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
