import itertools

import pytest
from playwright.sync_api import expect

from rankguard.api.http.dashboard import page_of
from tests.api.conftest import marked_model  # noqa: F401
from tests.api.scripted import ScriptedServer
from tests.gateway.support import Gateway, Wire
from tests.gateway.test_forwarding import SCRIPT, TEXT, half_way
from tests.support.server import completion_body
from tests.tools.support import (
    degraded_status,
    gateway_status,
    incident,
    lost_host_status,
    quiet_faults_status,
    rank_status,
    serving,
    status_body,
)

pytestmark = pytest.mark.slow

NOW = status_body()["time"]
# The least contrast of any pill, as WCAG reckons it, with its tint laid over what is behind it.
LEAST_CONTRAST = """() => {
  const canvas = document.createElement("canvas").getContext("2d");
  const luminance = (...layers) => {
    for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
    const linear = [...canvas.getImageData(0, 0, 1, 1).data].map(value => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  };
  return Math.min(...[...document.querySelectorAll(".pill")].flatMap(pill => {
    const {color, backgroundColor} = getComputedStyle(pill);
    return [...document.querySelectorAll("body, main .card")].map(behind => {
      const pair = [luminance(color), luminance(getComputedStyle(behind).backgroundColor, backgroundColor)];
      return Math.max(...pair) / Math.min(...pair);
    });
  }));
}"""
CUT_AT_390_PX = """nodes => nodes.filter(node => node.getBoundingClientRect().right > 390
    || node.scrollWidth > node.clientWidth + 1).map(node => node.outerHTML)"""


def stand_in(status, subject="server"):
    """Serves the page, and whatever `status(headers)` gives."""
    page = page_of(subject).encode()
    return serving(lambda path, body, headers: (200, [page]) if path.endswith("/dashboard") else status(headers))


def test_it_follows_a_real_hang(page, server):
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#state")).to_have_text("serving")
    expect(page.locator("#ranks td[data-label=Device]")).to_have_text(["cpu:0", "cpu:1", "cpu:2"])
    known = page.locator("details").count()
    server.chaos("hang", rank=1)
    server.complete([5, 6, 7], 8)
    expect(page.locator("details")).to_have_count(known + 1)
    status, newest = server.status(), page.locator("details").first
    expect(newest.locator("summary")).to_contain_text("stalledrank 1")
    expect(newest.locator("summary")).to_contain_text("recovered by standby")
    newest.locator("summary").click()
    expect(newest.locator("pre")).to_be_visible()
    assert newest.locator("pre").text_content() == status["incidents"][-1]["stack"]
    expect(page.locator("#outages tbody tr").first).to_contain_text(f"stalled #{status['incidents'][-1]['id']}")
    expect(page.locator("#plot .mark title").last).to_have_text("stalled, rank 1")
    expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text(str(status["ranks"][1]["pid"]))
    assert set(loaded) == {f"{server.url}/dashboard", f"{server.url}/status"}


def test_rates_come_from_the_servers_counters_and_clock(page):
    polls = itertools.count()

    def status(headers):
        seconds = 2 * next(polls)
        ranks = [rank_status(0), rank_status(1, lag_seconds=0.4 * seconds)]
        body = status_body(ranks=ranks, generation_tokens=150 * seconds, incidents=[incident(stack="in forward")])
        history = [[NOW + each, 150 * each] for each in range(seconds + 1)]
        return 200, body | {"time": NOW + seconds, "token_history": history}

    with stand_in(status) as url:
        page.goto(f"{url}/behind/a/proxy/dashboard")
        expect(page.locator("#rate")).to_have_text("150")
        expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text("40%")
        page.locator("summary").click()
        sampled = page.locator("#plot .curve").get_attribute("points")
        expect(page.locator("#plot .curve")).not_to_have_attribute("points", sampled)
        expect(page.get_by_text("in forward")).to_be_visible()


def test_a_degraded_server_is_shown_and_its_text_stays_text(page):
    text = '<img src=x onerror="document.body.remove()">&amp;'
    with stand_in(lambda headers: (200, degraded_status(text))) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#size")).to_have_text("2 of 3 degraded")
        expect(page.locator("#set-aside")).to_contain_text("cuda:2")
        assert page.locator("body").text_content().count(text) == 7
        assert page.locator("img").count() == 0


def test_it_asks_for_the_key(page):
    def status(headers):
        sent = headers.get("Authorization", "").encode("latin-1")
        return (200, status_body()) if sent == "Bearer sésame€".encode() else (401, {})

    with stand_in(status) as url:
        page.goto(f"{url}/dashboard")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("refused that key")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill("sésame€")
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("serving")
        page.reload()
        expect(page.locator("#state")).to_have_text("serving")


def test_it_says_when_the_server_is_away_and_comes_back(page):
    answers = [(502, {})]
    with stand_in(lambda headers: answers[-1]) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#state")).to_have_text("unreachable")
        answers.append((200, status_body(state="starting", ranks=[], tensor_parallel_size=0)))
        expect(page.locator("#state")).to_have_text("starting")
        expect(page.locator("#notice")).to_be_hidden()


def test_a_lost_host_shows_what_clients_lost_and_the_growing_back(page):
    with stand_in(lambda headers: (200, lost_host_status())) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("header")).to_contain_text("org/big-model")
        expect(page.locator("#state.warn")).to_have_text("serving, degraded")
        expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text("cuda:1")
        expect(page.locator("#errors")).to_have_text("3 failed, 12 refused")
        expect(page.locator("#fallbacks tbody")).to_have_text("attentionplain torchit gave a wrong result")
        cells = page.locator("#outage-1 td:not(:first-child)")
        expect(cells).to_have_text(["7.00 s", "4.00 s", "3", "12", "host_lost, resized #1"])
        assert page.locator("main").text_content().count("7.00 s") == 1
        page.locator("summary").click()
        expect(page.get_by_text("Failed: req-1, req-2 and 1 more")).to_be_visible()
        expect(page.locator("#events li").first).to_contain_text("grew from 1 rank to 2")
        expect(page.locator("#plot .mark title")).to_have_text(["host_lost, rank 2", "1 → 2 ranks"])
        # The plot spans 30 s, so the two marks, which are 20 s apart, give its scale.
        lost, grown = (float(line.get_attribute("x1")) for line in page.locator("#plot .mark line").all())
        bands = page.locator("#plot .band").evaluate_all(
            "all => all.map(b => [b.x.baseVal.value, b.width.baseVal.value])"
        )
    second = (grown - lost) / 20
    in_seconds = [(round((x - lost) / second - 25, 2), round(width / second, 2)) for x, width in bands]
    assert in_seconds == [(-26, 7), (-9, 8)]


def test_damaged_weights_say_since_when_and_counts_of_one_are_singular(page):
    damaged = incident(cause="corrupt", damaged_since=NOW - 61, requests_resumed=1, tokens_recomputed=1)
    with stand_in(lambda headers: (200, status_body(incidents=[damaged, incident(id=2)]))) as url:
        page.goto(f"{url}/dashboard")
        since = page.evaluate("time => clock(time)", NOW - 61)
        expect(page.locator("#incident-1 summary")).to_contain_text(f"answers since {since} may be wrong")
        expect(page.locator("#incident-2")).not_to_contain_text("wrong")
        expect(page.locator("#incident-1")).to_contain_text("1 request resumed, 1 token recomputed")


def test_quiet_faults_and_each_gpus_findings_are_named(page):
    page.set_viewport_size({"width": 390, "height": 800})
    with stand_in(lambda headers: (200, quiet_faults_status())) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#ranks td[data-label=Slowdown] .warn")).to_have_text(["2.4×"])  # noqa: RUF001
        expect(page.locator("summary")).to_contain_text(
            ["serving on", "rank 1damaged cache", "rank 2wrong arithmetic", "cut between node-a and node-b"]
        )
        errors = "5 corrected ECC errors, 1 uncorrected ECC error, Xid 48"
        expect(page.locator("#gpus td.prose")).to_contain_text(["nothing amiss", "throttled by thermal", errors])
        expect(page.locator("#incident-2")).to_contain_text(errors)
        assert page.locator("html, header, td, summary").evaluate_all(CUT_AT_390_PX) == []


def test_it_is_the_oldest_marks_that_lose_their_labels(page):
    faults = [incident(id=1 + each, rank=each, time=NOW - 18 + 4 * each) for each in range(5)]
    history = [[NOW - ago, 1000 - ago] for ago in range(200, -1, -1)]
    with stand_in(lambda headers: (200, status_body(incidents=faults, token_history=history))) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#plot .mark")).to_have_count(5)
        expect(page.locator("#plot .mark text")).to_have_text(["exited, rank 3", "exited, rank 4"])


def test_without_contact_it_stays_readable_and_a_restart_is_told(page):
    answers = [(200, lost_host_status())]
    with stand_in(lambda headers: answers[-1]) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#incident-1")).to_be_visible()
        answers.append((502, {}))
        expect(page.locator("#notice")).to_contain_text("What follows is from then")
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        assert page.locator("main, .card").evaluate_all("all => all.every(n => getComputedStyle(n).opacity === '1')")
        answers.append((200, lost_host_status()))
        expect(page.locator("#notice")).to_be_hidden()
        expect(page.locator("#restart")).to_be_hidden()
        answers.append((200, status_body(started=NOW)))
        expect(page.locator("#restart")).to_contain_text(f"restarted at {page.evaluate('time => clock(time)', NOW)}")
        expect(page.locator("#incident-1")).to_have_count(0)


def test_a_gateways_page_follows_a_real_move_and_a_loss(page, marked_model):  # noqa: F811
    with (
        ScriptedServer(marked_model, served_model_name=("small",)) as first,
        ScriptedServer(marked_model, served_model_name=("small",)) as second,
        Wire(first.port) as wire,
        Gateway(wire, second, api_key=("sesame",), recovery_timeout=0.5) as gateway,
    ):
        page.goto(gateway.url)
        page.get_by_label("This gateway needs its API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#size")).to_have_text("2 of 2 serving")
        expect(page.locator("#replicas td[data-label=Model]")).to_have_text(["small"] * 2)
        expect(page.locator("#replicas td[data-label=Version]")).to_have_text([gateway.status()["version"]] * 2)
        stream = half_way(gateway, [first, second])
        first.service.state = "starting"
        wire.reset()
        assert stream.finish() == SCRIPT
        (move,) = gateway.status()["moves"]
        pause = page.evaluate("seconds => duration(seconds)", move["pause_seconds"])
        expect(page.locator("#moves td:not(:first-child)")).to_have_text(
            ["1", pause, wire.url, second.url, move["cause"]]
        )
        expect(page.locator("#state")).to_have_text("serving, degraded")
        second.service.state = "starting"
        expect(page.locator("#state.bad")).to_have_text("down")
        assert (
            gateway.http.post(TEXT, json=completion_body([5], 1), headers={"x-request-id": "late"}).status_code == 503
        )
        expect(page.locator("#losses tbody")).to_contain_text("1 refused503")
        page.locator("#losses summary").click()
        expect(page.get_by_text("late", exact=True)).to_be_visible()


def test_on_a_gateways_page_text_stays_text_and_fits_390_px(page):
    text = '<img src=x onerror="document.body.remove()">&amp;' + "x" * 100
    page.set_viewport_size({"width": 390, "height": 800})
    with stand_in(lambda headers: (200, gateway_status(text)), "gateway") as url:
        page.goto(f"{url}/dashboard")
        page.locator("#losses summary").click()
        expect(page.locator("#problems tbody tr").first).to_contain_text("1 waiting request")
        expect(page.locator("#replicas td[data-label=Replica]")).to_have_text(["1", "2"])
        assert page.locator("body").text_content().count(text) == 6 and page.locator("img").count() == 0
        assert page.locator("html, header, td, summary").evaluate_all(CUT_AT_390_PX) == []


def test_with_no_device_no_rank_serves_and_no_standby_warms(page):
    with stand_in(lambda headers: (200, status_body(state="recovering", ranks=[], standby="warming"))) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#size")).to_have_text("0 of 2")
        expect(page.locator("#standby")).to_have_text("none")
        expect(page.locator("#ranks")).to_be_hidden()


def test_the_plot_has_the_servers_history_at_once_and_no_line_where_it_stood_still(page):
    busy = [[NOW - ago, 100 * (200 - ago)] for ago in [*range(200, 100, -1), *range(50, -1, -1)]]
    history = [[NOW - 400, 0], *busy]
    with stand_in(lambda headers: (200, status_body(token_history=history))) as url:
        page.goto(f"{url}/dashboard")
        expect(page.locator("#plot .curve")).to_have_count(2)
        curves = [curve.get_attribute("points").split() for curve in page.locator("#plot .curve").all()]
    assert [len(points) for points in curves] == [1 + 1 + 99, 50]


def test_a_loss_of_contact_has_its_time_and_no_rate_is_made_up_across_it(page):
    answers = [(200, status_body())]
    with stand_in(lambda headers: answers[-1]) as url:
        page.clock.set_fixed_time(NOW - 3600)
        page.goto(f"{url}/dashboard")
        page.clock.set_fixed_time(NOW)
        page.wait_for_function("now => heardAt === now", arg=NOW)
        answers.append((502, {}))
        expect(page.locator("#state")).to_have_text("unreachable")
        page.clock.set_fixed_time(NOW + 3600)
        wait_for_a_poll(page)
        expect(page.locator("#notice")).to_contain_text(f"since {page.evaluate('time => clock(time)', NOW)}")
        answers.append((200, status_body(time=NOW + 2, generation_tokens=5000)))
        page.wait_for_function("document.querySelector('#state').textContent === 'serving'")
        assert (page.locator("#rate").inner_text().strip(), page.locator("#plot .curve").count()) == ("-", 0)


def test_at_390_px_reasons_and_stacks_are_on_the_screen(page):
    page.set_viewport_size({"width": 390, "height": 800})
    with stand_in(lambda headers: (200, lost_host_status())) as url:
        page.goto(f"{url}/dashboard")
        page.locator("summary").click()
        expect(page.locator("pre")).to_be_visible()
        assert page.locator("html, header, td, pre, li, summary").evaluate_all(CUT_AT_390_PX) == []


def wait_for_a_poll(page):
    for _ in range(2):  # The second begins only after the first is shown.
        page.wait_for_event("request")


def test_polls_keep_the_selection_and_the_focus(page):
    polls = itertools.count(1)

    def status(headers):
        count, body = next(polls), lost_host_status()
        body["ranks"][0]["heartbeat_age_seconds"] = body["incidents"][0]["recover_seconds"] = count
        body["incidents"] += [incident(id=1 + each) for each in range(1, count)]
        return 200, body | {"time": NOW + count}

    with stand_in(status) as url:
        page.goto(f"{url}/dashboard")
        (summary := page.locator("#incident-1 summary")).click()
        for selector in ("#ranks td:nth-child(5)", "#incident-1 pre"):
            page.locator(selector).first.evaluate("node => getSelection().selectAllChildren(node)")
            selected, shown = page.evaluate("String(getSelection())"), summary.text_content()
            expect(summary).not_to_have_text(shown)
            assert selected and page.evaluate("String(getSelection())") == selected
        expect(summary).to_be_focused()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_pills_of_every_tone_can_be_read(page, scheme):
    page.emulate_media(color_scheme=scheme)
    with stand_in(lambda headers: (200, lost_host_status())) as url:
        page.goto(f"{url}/dashboard")
        for tone in ("good", "warn", "bad", "muted"):
            expect(page.locator(f".pill.{tone}").first).to_be_visible()
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
