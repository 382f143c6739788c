"""The built-in page's chat, in a real browser."""

import json
import os
import re
import signal
import time

import pytest
from playwright.sync_api import expect
from proxies import nginx
from served import free_port

from daemon import SMALL, TINY, Daemon, wait_until

HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p><b>bold</b>'
CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def small():
    with Daemon(SMALL, "--replicas", "1", "--context", "4096") as server:
        yield server


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, question):
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_label("Message").fill(question)
    page.get_by_label("Message").press("Enter")


def adding(page, **fields):
    """Gives the list of the conversations that the page sends."""
    sent = []

    def change(route):
        sent.append([turn["content"] for turn in route.request.post_data_json["messages"]])
        route.continue_(post_data=json.dumps({**route.request.post_data_json, **fields}))

    page.route(CHAT, change)
    return sent


def scripting_answers(page):
    """The chat's answers then come from the function that this gives, which sends some pieces of text."""
    page.add_init_script("""
        const [realFetch, encoder] = [fetch, new TextEncoder()];
        window.fetch = async (path, options) => path !== "v1/chat/completions" ? realFetch(path, options)
          : new Response(new ReadableStream({ start: (stream) => { window.stream = stream; } }));
        window.sendPieces = async (pieces) => {
          for (const content of pieces) {
            stream.enqueue(encoder.encode(`data: ${JSON.stringify({ choices: [{ delta: { content } }] })}\\n\\n`));
            await new Promise((resolve) => setTimeout(resolve, 5));
          }
        };
    """)
    return lambda *pieces: page.evaluate("pieces => sendPieces(pieces)", list(pieces))


def hidden_below(page):
    return page.locator("#transcript").evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight")


def test_it_asks_for_a_key_in_plain_words_and_then_chats(page):
    with Daemon(SMALL, "--replicas", "1", config="[[key]]\nname = 'a'\nsecret = 'hush'") as server:
        adding(page, temperature=0)
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_hidden()
        for key, problem in [("wrong", "The server does not know this key."), ("hush", "")]:
            page.get_by_label("API key").fill(key)
            button(page, "Use key").click()
            expect(page.locator("#problem")).to_have_text(problem)
        ask(page, "What is the capital of France?")
        expect(page.locator(".assistant")).to_contain_text("s for the prompt")
        expect(page.locator(".assistant .text")).to_contain_text("Paris")


def test_it_stops_asking_for_a_key_once_the_server_needs_none(page):
    with Daemon(TINY, "--replicas", "1") as server:
        refusal = {"error": {"code": "invalid_api_key", "message": "no key"}}
        page.route("**/v1/models", lambda route: route.fulfill(status=401, json=refusal))
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_visible()
        page.unroute("**/v1/models")
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(button(page, "Send")).to_be_enabled()


def test_markdown_is_rendered_with_code_that_scrolls_and_copies_and_nothing_is_fetched(page, small):
    code = "print(" + "1 + " * 200 + "1)"
    answer = f"**Bold** ![a](/image.png) [b](/link)\n\n```python\n{code}\n```\n\n{HOSTILE}"
    pieces = [answer[at : at + 7] for at in range(0, len(answer), 7)]
    events = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces] + ["[DONE]"]
    page.route(CHAT, lambda route: route.fulfill(body="".join(f"data: {event}\n\n" for event in events)))
    asked = set()
    page.on("request", lambda request: asked.add(request.url.removeprefix(small.url)))
    page.goto(small.url)
    ask(page, "Hi")
    expect(page.locator(".text")).to_contain_text(HOSTILE)
    expect(page.locator(".text strong")).to_have_text("Bold")
    block = page.locator(".text pre").first
    assert block.evaluate("pre => pre.scrollWidth > pre.clientWidth && pre.clientHeight < 60")
    expect(block.locator("code")).to_have_css("font-family", re.compile("monospace"))
    button(page, "Copy").first.click()
    page.get_by_label("Message").press("Control+v")
    assert page.get_by_label("Message").input_value().strip() == code
    assert page.locator(".text :is(a, img, script, b)").count() == 0 and page.evaluate("window.ran") is None
    assert all(re.match(r"/($|status|page/|v1/)", path) for path in asked), asked


def test_hostile_text_from_the_model_the_config_and_the_user_stays_text(page):
    with Daemon(SMALL, "--replicas", "1", config=f"[[model]]\nname = '{HOSTILE}'") as server:
        adding(
            page,
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"const": HOSTILE}},
            },
        )
        page.goto(server.url)
        ask(page, HOSTILE)
        expect(page.locator(".assistant .text")).to_contain_text(
            "<script>window.ran=1</script></p><b>bold</b>"
        )
        expect(page.locator(".user")).to_have_text(HOSTILE)
        expect(page.locator(".replica")).to_contain_text(HOSTILE)
        expect(page.locator("#charts")).to_contain_text(HOSTILE)
        assert (
            page.locator("body img, body script, body b").count() == 0 and page.evaluate("window.ran") is None
        )


def test_the_menu_has_the_chat_models_that_are_there_now(page):
    def config(*names):
        tables = "".join(
            f"[[model]]\nsource = '{TINY}'\nname = '{name}'\nreplicas = 1\n{more}\n" for name, more in names
        )
        return "[[model]]\nsource = 'sentence-transformers/all-MiniLM-L6-v2'\n" + tables

    with Daemon(config=config(("old", ""), ("kept", ""))) as server:
        page.goto(server.url)
        expect(page.locator("option")).to_have_text(["old (loaded)", "kept (loaded)"])
        page.get_by_label("Model").select_option("kept")
        assert server.reload(config(("kept", ""), ("new", "idle_seconds = 1"))).returncode == 0
        expect(page.locator("option")).to_have_text(["kept (loaded)", "new (not loaded)"])
        expect(page.get_by_label("Model")).to_have_value("kept")


def test_an_outage_is_forgotten_once_the_server_is_ready(page, small):
    refusal = {"status": 503, "json": {"error": {"code": "not_ready", "message": "see /status"}}}
    page.route(CHAT, lambda route: route.fulfill(**refusal))
    page.route("**/ready", lambda route: route.fulfill(**refusal))
    page.goto(small.url)
    with page.expect_response("**/ready"):
        ask(page, "Hi")
    expect(page.get_by_role("alert")).to_have_text("The model is not ready yet.")
    page.unroute("**/ready")
    expect(page.locator("#problem")).to_be_empty()


def test_a_full_queue_leaves_the_buttons_in_view_and_is_forgotten(page):
    with Daemon(SMALL, "--replicas", "1", config="queue = 0\n[[model]]\nspeculation = 'off'") as server:
        adding(page, max_tokens=2)
        page.goto(server.url)
        ask(page, "Say hello")
        expect(page.locator(".note")).to_contain_text(re.compile("for the prompt|Cut off"))
        with server.unread_request(max_tokens=400):
            wait_until(lambda: server.states() == ["busy"])
            os.kill(server.replicas()[0]["pid"], signal.SIGSTOP)
            ask(page, "One\ntwo\nthree")
            expect(page.get_by_role("alert")).to_contain_text("the queue is full")
            expect(button(page, "Send")).to_be_in_viewport(ratio=0.9)
            os.kill(server.replicas()[0]["pid"], signal.SIGCONT)
        # It stays for the server's `Retry-After`, which is at most a minute.
        expect(page.locator("#problem")).to_be_empty(timeout=70_000)


def test_a_long_answer_is_rendered_in_steps_and_stays_rendered_if_the_server_goes(page, small):
    send, renderings = scripting_answers(page), []
    page.goto(small.url)
    ask(page, "Hi")
    page.on("request", lambda request: request.post_data and renderings.append(time.monotonic()))
    send("**bold** " + "word " * 4000, *["more "] * 200, "end")
    expect(page.locator(".text")).to_contain_text("more end")
    # An answer of 20 kB waits 250 ms between renderings.
    assert 2 <= len(renderings) <= 2 + (renderings[-1] - renderings[0]) / 0.2
    page.route("**/page/markdown", lambda route: route.abort())
    page.route("**/v1/models", lambda route: route.abort())
    send(" **late**")
    expect(page.locator(".assistant")).to_contain_text("**late**")
    expect(page.locator(".text strong")).to_have_text("bold")
    for _ in range(2):
        page.wait_for_event("requestfailed", lambda request: request.url.endswith("/v1/models"))
    expect(page.locator("#problem")).to_be_empty()


def test_a_small_scroll_up_holds_and_the_end_is_followed_again(page, small):
    send, transcript = scripting_answers(page), page.locator("#transcript")
    page.goto(small.url)
    ask(page, "Hi")
    for word, scroll, is_followed in [("first", 0, True), ("second", -5, False), ("third", 9999, True)]:
        transcript.evaluate(f"box => box.scrollBy(0, {scroll})")
        send("line\n\n" * 30 + word)
        expect(page.locator(".text")).to_contain_text(word)
        assert (hidden_below(page) < 2) == is_followed, word


def test_a_long_answer_stays_in_view_unless_one_scrolls_up_and_says_that_it_was_stopped(page, small):
    adding(page, ignore_eos=True)
    page.goto(small.url)
    page.get_by_label("Message").fill("Tell a story." + "\nGo on." * 20)
    assert page.get_by_label("Message").bounding_box()["height"] > 100
    button(page, "Send").dblclick()
    wait_until(lambda: len(page.locator(".text").inner_text()) > 400, 30)
    expect(button(page, "Stop")).to_be_in_viewport(ratio=0.9)
    assert hidden_below(page) < 2
    page.locator("#transcript").evaluate("box => box.scrollTop = 0")
    length = len(page.locator(".text").inner_text())
    wait_until(lambda: len(page.locator(".text").inner_text()) > length + 100, 30)
    assert page.locator("#transcript").evaluate("box => box.scrollTop") == 0
    button(page, "Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    small.wait_until_idle()


def test_a_waiting_message_is_shown_and_one_that_is_stopped_leaves_no_turn(page, small):
    sent = adding(page, max_tokens=2, ignore_eos=True)
    page.goto(small.url)
    box = page.get_by_label("Message")
    with small.unread_request():
        wait_until(lambda: small.states() == ["busy"])
        ask(page, "First")
        expect(page.locator(".message")).to_have_text(["First", "Waiting for the model\u2026"])
        button(page, "Stop").click()
        expect(box).to_have_value("First")
        expect(page.locator(".message")).to_have_count(0)
        ask(page, "Second")
        box.fill("typed meanwhile")
    expect(page.locator(".note")).to_contain_text("Cut off at the limit")
    expect(box).to_have_value("typed meanwhile")
    assert sent[-1] == ["Second"]


def test_a_full_context_points_to_clear_which_also_clears_the_error(page):
    with Daemon(SMALL, "--replicas", "1", "--context", "64") as server:
        sent = adding(page, ignore_eos=True)
        page.goto(server.url)
        ask(page, "Hi")
        expect(page.locator(".note")).to_contain_text("Cut off. The model's context is full. Press Clear")
        ask(page, "Go on, and tell me a great deal more about all of that")
        expect(page.get_by_role("alert")).to_contain_text("Press Clear")
        button(page, "Clear").click()
        expect(page.locator("#problem")).to_be_empty()
        ask(page, "Again")
        expect(page.locator(".note")).to_contain_text("Cut off")
        assert sent[-1] == ["Again"]


def test_behind_a_proxy_whose_backend_is_down_it_says_so_and_recovers(page, tmp_path):
    backend = f"127.0.0.1:{free_port()}"
    with nginx(backend, tmp_path) as address:
        with Daemon(TINY, "--listen", backend, "--replicas", "1"):
            page.goto(f"http://{address}")
            expect(button(page, "Send")).to_be_enabled()
        with page.expect_response(CHAT) as refusal:
            ask(page, "Hi")
        assert refusal.value.status == 502
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
        expect(page.get_by_role("status")).to_have_text("the server does not answer")
        expect(page.get_by_label("Message")).to_have_value("Hi")
        with Daemon(TINY, "--listen", backend, "--replicas", "1", config="[[model]]\nname = 'other'"):
            expect(page.locator("option")).to_have_text(["other (loaded)"])
            expect(page.locator("#problem")).to_be_empty()
            expect(page.locator("#age")).to_be_hidden()
