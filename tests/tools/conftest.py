import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server
from tests.tools.support import program


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    """In 16 bits, where a smaller group rounds differently, and so may take another greedy path."""
    model = write_checkpoint(tmp_path_factory.mktemp("model"), dtype="bfloat16")
    with Server(model, "--tensor-parallel-size", "3", "--enable-chaos") as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.wait_for_standby()
    return shared_server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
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
