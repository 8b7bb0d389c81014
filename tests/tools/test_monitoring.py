import argparse
import json
import re
import subprocess
import urllib.parse
import urllib.request
from typing import get_args

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rankguard.cli.options import add_settings, read_settings
from rankguard.gateway.status import GatewayStatus, ReplicaStatus, metrics_text
from rankguard.supervisor.telemetry.status import Cause, Incident, ServerEvent, Status
from tests.support.installs import run
from tests.support.server import wait_until
from tests.tools.support import ROOT, program

MONITORING = ROOT / "configs/monitoring"
[GROUP] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
RULES = [rule for rule in GROUP["rules"] if "alert" in rule]
METRIC_NAME = re.compile(r"\b(?:rankguard_|vllm:)[a-z][a-z0-9_]*")

# Users' dashboards, routers and autoscalers rely on these, so none may ever go.
PROMISED = {
    "gauge": "rankguard_up rankguard_standby_ready rankguard_tensor_parallel_size rankguard_rank_heartbeat_age_seconds "
    "vllm:num_requests_running vllm:num_requests_waiting vllm:kv_cache_usage_perc vllm:cache_config_info",
    "counter": "rankguard_http_requests "
    "rankguard_incidents rankguard_rank_collectives rankguard_rank_lag_seconds rankguard_requests_resumed "
    "rankguard_tokens_recomputed vllm:prompt_tokens vllm:generation_tokens vllm:prefix_cache_queries "
    "vllm:prefix_cache_hits vllm:num_preemptions vllm:request_success vllm:spec_decode_num_draft_tokens "
    "vllm:spec_decode_num_accepted_tokens",
    "histogram": "rankguard_recovery_seconds vllm:time_to_first_token_seconds vllm:inter_token_latency_seconds "
    "vllm:request_time_per_output_token_seconds vllm:e2e_request_latency_seconds vllm:request_queue_time_seconds "
    "vllm:request_prefill_time_seconds vllm:request_decode_time_seconds vllm:request_prompt_tokens "
    "vllm:request_generation_tokens",
}
LABELS = {
    "rankguard_http_requests": {"route", "status"},
    "rankguard_incidents": {"cause", "rank"},
    "rankguard_rank_heartbeat_age_seconds": {"rank"},
    "rankguard_rank_collectives": {"rank"},
    "rankguard_rank_lag_seconds": {"rank"},
    "vllm:cache_config_info": {"block_size", "num_gpu_blocks"},
    "vllm:request_success": {"finished_reason"},
}


def fetch(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


@pytest.fixture
def families(server):
    return {family.name: family for family in text_string_to_metric_families(fetch(f"{server.url}/metrics"))}


@pytest.fixture(scope="module")
def query(shared_server, tmp_path_factory):
    """Asks a real Prometheus that runs our configuration, at a faster pace and on this server."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [shared_server.url.removeprefix("http://")]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    log = folder / "log"

    def query(expression):
        address = re.search(r'Listening on" address=(\S+)', log.read_text())[1]
        answer = fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return [series["metric"] for series in json.loads(answer)["data"]["result"]]

    with log.open("w") as file, subprocess.Popen([program("prometheus"), *flags], cwd=folder, stderr=file) as process:
        try:
            wait_until(lambda: "ready to receive web requests" in log.read_text())
            wait_until(lambda: query("count_over_time(rankguard_up[1m]) > 2"))
            yield query
        finally:
            process.terminate()


@pytest.mark.slow
def test_a_real_prometheus_alerts_on_a_killed_rank(server, query):
    firing = 'ALERTS{alertstate="firing"}'
    assert query(firing) == []
    server.chaos("kill", rank=1)
    wait_until(lambda: query(firing))
    alerts = [(alert["alertname"], alert["cause"], alert["rank"]) for alert in query(firing)]
    assert alerts == [("RankguardIncident", "exited", "1")]


@pytest.mark.slow
def test_every_grafana_query_runs(server, query):
    dashboard = json.loads((MONITORING / "grafana.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for expression in expressions + [annotation["expr"] for annotation in dashboard["annotations"]["list"]]:
        filled = re.sub(r"\$__\w+", "1m", expression).replace("$instance", ".*")
        shows_only_faults = expression.endswith("> 0") or "set_aside" in expression
        assert query(filled) or shows_only_faults or "_gpu_" in expression, expression


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_passes(arguments):
    run(program("promtool"), *arguments.split(), cwd=MONITORING)


@pytest.mark.slow
def test_every_alert_fires_under_another_jobs_name(tmp_path):
    """The cases of the job `rankguard`, as a scrape of all of a cluster's pods would label them."""
    cases = (MONITORING / "alerts.test.yml").read_text().replace("[alerts.yml]", f"[{MONITORING / 'alerts.yml'}]")
    cases = cases.replace('job="rankguard"', 'job="pods", app="rankguard"')
    (tmp_path / "cases.yml").write_text(cases.replace("job: rankguard", "job: pods, app: rankguard"))
    run(program("promtool"), "test", "rules", tmp_path / "cases.yml")


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    cases = {(case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]}
    assert cases == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


def test_the_promised_metrics_are_exported(families):
    for kind, names in PROMISED.items():
        for name in names.split():
            labels = LABELS.get(name, set()) | ({"model_name", "engine"} if name.startswith("vllm:") else set())
            assert (families[name].type, set(families[name].samples[0].labels) - {"le"}) == (kind, labels), name


def test_every_metric_that_is_named_is_exported_and_the_reverse(families):
    replicas = [ReplicaStatus("url", "serving", 0, None, None)]
    counts = dict.fromkeys(("requests_waiting", "streams_moved", "requests_failed", "held_bytes"), 0)
    gateways = metrics_text(GatewayStatus(state="serving", version="", replicas=replicas, **counts)).decode()
    ours = [
        each for each in (*families.values(), *text_string_to_metric_families(gateways)) if METRIC_NAME.match(each.name)
    ]
    names = {family.name + "_total" * (family.type == "counter") for family in ours}
    exported = names | {sample.name for family in ours for sample in family.samples}
    for path in [*MONITORING.iterdir(), *ROOT.glob("docs/*.md"), ROOT / "README.md"]:
        assert set(METRIC_NAME.findall(path.read_text())) <= exported, path
    assert names <= set(METRIC_NAME.findall((ROOT / "docs/monitoring.md").read_text()))


def test_the_docs_cover_every_cause_alert_and_field():
    headings = set(re.findall(r"^### `?(\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE))
    assert headings == {*get_args(Cause), *(rule["alert"] for rule in RULES)}
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert {*Status.__struct_fields__, *Incident.__struct_fields__, *ServerEvent.__struct_fields__} <= named


def test_kubernetes_probes_answer_and_a_pod_has_time_to_drain(server):
    deployment, *_ = yaml.safe_load_all((ROOT / "configs/kubernetes/rankguard.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    container = pod["containers"][0]
    parser = argparse.ArgumentParser()
    add_settings(parser)
    settings = read_settings(parser.parse_args(container["args"]))
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.drain_timeout
    assert container["resources"]["limits"]["nvidia.com/gpu"] == settings.tensor_parallel_size
    assert container["ports"][0]["containerPort"] == settings.port
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/live", "/live", "/health"]
    for path in paths:
        fetch(server.url + path)
