"""The built-in page, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from daemon import SMALL, TINY, Daemon

HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p><b>bold</b>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


def ask(page, question):
    page.get_by_label("Message").fill(question)
    page.get_by_label("Message").press("Enter")


def test_it_asks_for_a_key_and_then_chats_and_shows_the_replicas_live(page):
    with Daemon(
        SMALL, "--replicas", "2", "--context", "100", config="[[key]]\nname = 'a'\nsecret = 'hush'"
    ) as server:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(server.url)
        expect(page.get_by_role("status")).to_have_text("2 of 2 replicas serving")
        expect(page.locator(".replica .badge")).to_have_text(["idle", "idle"])
        expect(page.get_by_label("Message")).to_be_hidden()
        for key, problem in [("wrong", "missing or unknown"), ("hush", "")]:
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
            expect(page.locator("#problem")).to_contain_text(problem)
        ask(page, "What is the capital of France?")
        expect(page.locator(".assistant")).to_contain_text("s for the prompt")
        assert page.locator(".assistant .text").inner_text().strip()
        expect(page.locator(".figure").nth(2)).to_contain_text("tokens/s")
        assert all(url.startswith(server.url) for url in asked)
        colours = set()
        for scheme in ["light", "dark"]:
            page.emulate_media(color_scheme=scheme)
            colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2
    expect(page.get_by_role("status")).to_have_text("the server does not answer")


def test_hostile_text_from_the_model_the_config_and_the_user_stays_text(page):
    def force_the_answer(route):
        forced = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": HOSTILE}}}
        route.continue_(post_data=json.dumps({**route.request.post_data_json, "response_format": forced}))

    with Daemon(SMALL, "--replicas", "1", config=f"[[model]]\nname = '{HOSTILE}'") as server:
        page.route("**/v1/chat/completions", force_the_answer)
        page.goto(server.url)
        ask(page, HOSTILE)
        expect(page.locator(".assistant .text")).to_have_text(json.dumps(HOSTILE))
        expect(page.locator(".user")).to_have_text(HOSTILE)
        expect(page.locator(".replica")).to_contain_text(HOSTILE)
        assert (
            page.locator("body img, body script, body b").count() == 0 and page.evaluate("window.ran") is None
        )


def test_a_page_of_another_origin_cannot_drive_a_server_without_keys(page):
    with Daemon(TINY, "--replicas", "1") as server, Daemon(TINY, "--replicas", "1") as other:
        page.goto(f"{other.url}/health")
        blind = {"method": "POST", "mode": "no-cors", "body": json.dumps({"prompt": "a", "max_tokens": 1})}
        page.evaluate(
            "([url, options]) => fetch(url, options).then(() => 0)", [f"{server.url}/v1/completions", blind]
        )
        assert "foreign_origin" in server.log() and server.metric("requests_total", outcome="completed") == 0
