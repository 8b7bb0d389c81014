import itertools

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.tools.support import ROOT, degraded_status, incident, program, rank_status, serving, status_body

pytestmark = pytest.mark.slow

PAGE = (ROOT / "api/http/dashboard.html").read_bytes()
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def stand_in(status):
    """Serves the page, and whatever `status(headers)` gives."""
    return serving(lambda path, body, headers: (200, [PAGE]) if path.endswith("/dashboard") else status(headers))


def test_it_follows_a_real_hang(page, server):
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#state")).to_have_text("serving")
    expect(page.locator("#ranks tr")).to_have_count(3)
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
    expect(page.locator("#plot .mark title").last).to_have_text("stalled, rank 1")
    expect(page.locator("#ranks tr").nth(1)).to_contain_text(str(status["ranks"][1]["pid"]))
    assert set(loaded) == {f"{server.url}/dashboard", f"{server.url}/status"}


def test_rates_come_from_the_servers_counters_and_clock(page):
    polls = itertools.count()

    def status(headers):
        seconds = 2 * next(polls)
        ranks = [rank_status(0), rank_status(1, lag_seconds=0.4 * seconds)]
        body = status_body(ranks=ranks, generation_tokens=150 * seconds, incidents=[incident(stack="in forward")])
        return 200, body | {"time": body["time"] + seconds}

    with stand_in(status) as url:
        page.goto(f"{url}/behind/a/proxy/dashboard")
        expect(page.locator("#rate")).to_have_text("150")
        expect(page.locator("#ranks tr").nth(1)).to_contain_text("40%")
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
