import json
import threading
import time
from collections import Counter
from xml.etree import ElementTree

import pytest
import uvloop

from benchmarks import compare
from rankguard.spec.errors import SetupError
from rankguard.tools.bench.load import Job, measure, random_jobs, read_jobs, summarize
from rankguard.tools.client import Answer, Client
from tests.tools.support import assert_refused, closed_port, event, rankguard, serving

DONE = event(b"[DONE]")


def chunk(text, finish_reason=None, **fields):
    return event({"choices": [{"text": text, "finish_reason": finish_reason, **fields}]})


def usage(prompt_tokens, completion_tokens):
    return event({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}})


def plain_server(seen=None):
    """Answers as llama.cpp does: no token ids, and the finish reason in a chunk without a token."""

    def respond(path, body, headers):
        if path == "/v1/models":
            return 200, {"data": [{"id": "plain"}]}
        if seen is not None:
            seen.append(body)
        count = body["max_tokens"]
        return 200, [chunk("a") * count, chunk("", "length"), usage(len(body["prompt"]), count), DONE]

    return respond


def measured(respond, jobs, output_len, **options):
    async def run(url):
        async with Client(url) as client:
            return await measure(client, "model", jobs, output_len, **{"concurrency": 1} | options)

    with serving(respond) as url:
        return uvloop.run(run(url))


def test_its_counts_are_the_servers_own(server):
    before = server.status()["generation_tokens"]
    flags = ("--input-len", 40, "--output-len", 17, "--concurrency", 3, "--num-prompts", 7, "--warmup", 2)
    result = rankguard("bench", "--url", server.url, "--json", *flags)
    report = json.loads(result.stdout)
    assert (result.returncode, report["requests"], report["failed"]) == (0, 7, 0)
    assert (report["prompt_tokens"], report["cached_tokens"], report["output_tokens"]) == (7 * 40, 0, 7 * 17)
    assert server.status()["generation_tokens"] - before == (7 + 2) * 17


def test_a_file_of_prompts_is_sent_as_written(tmp_path):
    path, seen = tmp_path / "prompts.jsonl", []
    path.write_bytes(
        '\ufeff{"prompt": "caf\u00e9\u2028", "max_tokens": 2}\r\n\r\n {"prompt": [5, 6], "id": 1}'.encode()
    )
    with serving(plain_server(seen)) as url:
        result = rankguard("bench", "--url", url, "--prompts", path, "--output-len", 9, "--warmup", 0)
    assert [(body["prompt"], body["max_tokens"]) for body in seen] == [("caf\u00e9\u2028", 2), ([5, 6], 9)]
    assert result.returncode == 0
    assert ["output", "tokens", "11"] in [line.split()[:3] for line in result.stdout.splitlines()]


@pytest.mark.parametrize("line", ["{", '"hi"', '{"text": "a"}', '{"prompt": ""}', '{"prompt": "a", "max_tokens": 0}'])
def test_a_bad_line_is_named(tmp_path, line):
    path = tmp_path / "prompts.jsonl"
    path.write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(SetupError, match=r"prompts\.jsonl, line 3: "):
        read_jobs(path)


@pytest.mark.parametrize(
    ("blocks", "problem"),
    [
        ([chunk("a"), chunk("b", "length"), DONE], "2 tokens arrived instead of 3"),
        ([chunk("a") * 4, chunk("", "length"), DONE], "4 tokens arrived instead of 3"),
        ([chunk("ab", "length", token_ids=[1, 2]), usage(1, 3), DONE], "2 tokens arrived instead of 3"),
        ([chunk("abc", "length", token_ids=[1, 2, 3]), usage(1, 4), DONE], "usage counts 4 tokens"),
        ([chunk("abc", "length"), usage(2, 3), DONE], "2 prompt tokens, but 1 were sent"),
        ([chunk("a") * 3, chunk("", "length")], "without [DONE]"),
        ([chunk("a") * 3, DONE], "finish reason is None"),
        ([chunk("a"), event({"error": {"message": "out of\nluck\x1b[2J"}}), DONE], r"out of luck\x1b[2J"),
        ([chunk("a"), b"data: {\n\n"], "broke after 1 tokens"),
    ],
)
def test_a_wrong_answer_fails(blocks, problem):
    report = measured(lambda *_: (200, blocks), [Job([7])], 3)
    assert (report.failed, report.output_tokens) == (1, 0)
    assert problem in next(iter(report.errors))


def test_events_may_be_cut_anywhere_and_written_in_any_legal_way():
    stream = b": comment\r\n\r\n" + chunk("é", token_ids=[1, 2]).replace(b"data: ", b"data:").replace(b"\n", b"\r\n")
    stream += b"\n" + chunk("", "length", token_ids=[3], prompt_token_ids=[9] * 100_000) + DONE
    blocks = [bytes([byte]) for byte in stream[:200]] + [stream[200:]]
    report = measured(lambda *_: (200, blocks), [Job([7])], 3)
    assert (report.errors, report.output_tokens) == ({}, 3)


def test_a_short_answer_is_exit_1():
    with serving(lambda *_: (200, [chunk("a", "length"), DONE])) as url:
        result = rankguard("bench", "--url", url, "--model", "any", "--warmup", 0, "--output-len", 2)
    assert (result.returncode, result.stderr) == (1, "4 of 4 failed: 1 tokens arrived instead of 2\n")


def test_concurrency_is_reached_and_never_passed():
    together, running, most = threading.Barrier(3, timeout=30), [], []

    def respond(*request):
        running.append(None)
        most.append(len(running))
        together.wait()
        running.pop()
        return plain_server()(*request)

    assert measured(respond, random_jobs(9, 4, 0), 1, concurrency=3).failed == 0
    assert max(most) == 3


def test_a_rate_spreads_the_requests_out():
    started = time.perf_counter()
    assert measured(plain_server(), random_jobs(40, 4, 0), 1, concurrency=40, rate=100.0).failed == 0
    assert time.perf_counter() - started > 0.25


def test_times_are_summed_up_rightly():
    answers = [Answer(sent=10, ended=15, times=[11, 12, 15]), Answer(sent=20, ended=25, times=[23, 25])]
    report = summarize(answers, Counter(), seconds=10)
    assert report.output_tokens_per_second == 0.5
    assert (report.time_to_first_token_seconds.mean, report.time_to_first_token_seconds.max) == (2, 3)
    assert (report.inter_token_seconds.p50, report.inter_token_seconds.max, report.request_seconds.mean) == (2, 3, 5)


def test_random_prompts_are_seeded_exact_and_part_early():
    jobs = random_jobs(2000, 50, seed=1)
    assert jobs == random_jobs(2000, 50, seed=1) != random_jobs(2000, 50, seed=2)
    assert {len(job.prompt) for job in jobs} == {50}
    assert len({tuple(job.prompt[:2]) for job in jobs}) == 2000


@pytest.mark.parametrize("text", ["node:81", "http://node:81/", " HTTP://Node:81/v1 ", "http://node:81/v1/"])
def test_a_url_may_be_written_in_the_usual_ways(text):
    assert Client(text).url == "http://node:81"


@pytest.mark.parametrize("text", ["", "ftp://node", "http://node:port", "http://[", "http://me:secret@node"])
def test_a_wrong_url_is_refused(text):
    with pytest.raises(SetupError, match="URL"):
        Client(text)


def test_errors_are_one_line():
    with closed_port() as url:
        assert_refused(rankguard("bench", "--url", url), url)
        assert_refused(rankguard("bench", "--url", url, "--concurrency", "0"), "--concurrency")


def test_the_comparison_takes_turns_and_reports_each_server():
    first, second = [], []
    workload = compare.Workload("small", clients=1, requests=1, input_len=600, output_len=2)
    with serving(plain_server(first)) as one, serving(plain_server(second)) as other:
        speeds = uvloop.run(compare.compare({workload: {"one": one, "other": other}}, rounds=3))
    assert [len(figures) for figures in speeds[workload].values()] == [3, 3]
    assert first[1:] == second[1:]
    assert len({tuple(body["prompt"]) for body in first}) == 4


def test_the_comparison_writes_medians():
    speeds = {compare.WORKLOADS["single"]: {"ours": [90.0, 100.0, 140.0], "<a&b>": [40.0, 50.0, 51.0]}}
    assert compare.markdown_table(speeds).splitlines()[2].endswith("| 100 (90 to 140) | 50 (40 to 51) | 2.00 |")
    chart = ElementTree.fromstring(compare.svg_chart(speeds))
    _, ours, theirs = (float(bar.get("width")) for bar in chart.findall("{*}rect"))
    assert ours == 2 * theirs
    assert "<a&b>" in [text.text for text in chart.findall("{*}text")]


def test_a_server_may_stand_in_for_one_workload():
    pairs = ["ours=a:1", "peer=b:1", "peer@batch=b:2"]
    assert compare.read_servers(pairs, "single") == {"ours": "a:1", "peer": "b:1"}
    assert compare.read_servers(pairs, "batch") == {"ours": "a:1", "peer": "b:2"}
    with pytest.raises(SetupError, match="peer@bacth"):
        compare.read_servers(["peer@bacth=b:2"], "batch")
