"""What the built-in page says of the server, in a real browser."""

import json
import os
import re
import signal

from playwright.sync_api import expect

from daemon import SMALL, TINY, Daemon, wait_until

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def expect_header(page, text, mood):
    expect(page.get_by_role("status")).to_contain_text(text)
    expect(page.get_by_role("status")).to_have_class(f"badge {mood}")


def chart(page, title):
    return page.locator("#charts .card").filter(has_text=title)


def test_a_selection_stays_and_a_stopped_server_is_dimmed_and_dated(page):
    with Daemon(TINY, "--replicas", "2") as server:
        page.goto(server.url)
        expect_header(page, "2 of 2 replicas serving", "good")
        expect(page.locator(".replica .badge")).to_have_text(["idle", "idle"])
        page.locator(".replica .quiet").first.select_text()
        server.complete(max_tokens=4, ignore_eos=True)
        expect(chart(page, "Decode: llama")).to_be_visible()
        assert page.evaluate("getSelection().toString()") == "llama"
        colours = set()
        for scheme in ["light", "dark"]:
            page.emulate_media(color_scheme=scheme)
            colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2
        expect(page.locator("#sockets")).to_have_css("filter", "none")
    expect_header(page, "the server does not answer", "bad")
    expect(page.locator("#age")).to_have_text(re.compile(r"This is how it was \d+ s ago"))
    expect(page.locator("#sockets")).to_have_css("filter", "grayscale(1)")
    expect(page.locator("#charts")).not_to_contain_text("now")


def test_the_header_tells_of_refusals_and_of_a_misplaced_replica(page):
    config = "queue = 0\nplacement_check_seconds = 1"
    with Daemon(SMALL, "--replicas", "1", config=config + "\n[[model]]\nthreads = 1") as server:
        page.goto(server.url)
        expect_header(page, "1 of 1 replicas serving", "good")
        [replica] = server.replicas()
        os.sched_setaffinity(replica["pid"], os.sched_getaffinity(0))
        expect_header(page, "1 misplaced", "warn")
        with server.unread_request():
            wait_until(lambda: server.states() == ["busy"])
            assert [server.complete().status_code for _ in range(3)] == [429] * 3
        expect_header(page, "3 requests refused in the last minute", "warn")


def test_charts_that_the_server_will_not_renew_are_dimmed_and_dated(page):
    with Daemon(TINY, "--replicas", "1") as server:
        page.goto(server.url)
        expect(chart(page, "Requests waiting").locator(".figure")).to_have_text("0")
        page.route("**/page/history", lambda route: route.fulfill(status=429))
        expect_header(page, "it answers only for its status", "warn")
        expect(chart(page, "Requests waiting").locator(".figure")).to_have_text(re.compile(r"^0\d+ s ago"))
        expect(page.locator("#charts")).to_have_css("filter", "grayscale(1)")
        expect(page.locator("#sockets")).to_have_css("filter", "none")


def test_a_failure_has_its_time_and_count_and_no_replica_is_worse_than_one(page):
    with Daemon(TINY, "--replicas", "2") as server:
        os.kill(server.replicas()[0]["pid"], signal.SIGKILL)
        page.goto(server.url)
        expect(page.locator(".replica").first).to_contain_text(re.compile(r"killed, \d+ s ago \(1 in all\)"))
        expect(page.locator(".replica .badge")).to_have_text(["idle", "idle"])
        failure = page.locator(".replica dd").filter(has_text="killed")
        failure.dblclick(position={"x": 5, "y": 5})
        expect(failure).not_to_have_text(failure.inner_text())
        assert page.evaluate("getSelection().toString()") == "killed"
        status = server.status()
        # A worker restarts too soon for the page to be sure of seeing it down.
        page.route("**/status", lambda route: route.fulfill(json=status))
        for down, text, mood in [
            (0, "1 of 2 replicas serving", "warn"),
            (1, "0 of 2 replicas serving; none for llama", "bad"),
        ]:
            status["replicas"][down]["state"] = "down"
            expect_header(page, text, mood)


def test_a_model_that_could_not_load_stays_red_though_it_may_be_tried_again(page):
    config = f"[[model]]\nsource = '{TINY}'\nreplicas = 1\n[[model]]\nsource = '{TINY}'\nname = 'broken'\nreplicas = 1\nruntime = '/bin/false'"
    with Daemon(config=config, wait=False) as server:
        wait_until(lambda: server.states() == ["idle", "unloaded"] and server.replicas()[1]["failures"])
        page.goto(server.url)
        expect_header(page, "none for broken", "bad")


def test_each_model_has_its_own_live_speed_and_a_prefill_shows_its_progress(page):
    config = f"[[model]]\nsource = '{SMALL}'\nname = 'chat'\nbatch_tokens = 64\ncontext = 8192\n[[model]]\nsource = '{EMBEDDER}'\nname = 'vectors'"
    with Daemon(config=config) as server:
        page.goto(server.url)
        with server.unread_request(prompt=[100] * 8000):
            expect(page.locator(".progress").first).to_contain_text(
                re.compile(r"Reading the prompt: [1-9][\d,]* of 8,000")
            )
            expect(chart(page, "Prefill: chat").locator(".figure")).to_have_text(re.compile(r"tokens/s$"))
        assert server.metric("requests_total", outcome="completed") == 0
        expect(chart(page, "Prefill: chat").locator(".figure")).to_contain_text(re.compile(r"[4-9] s ago"))
        server.client.embeddings.create(model="vectors", input="a few words")
        expect(chart(page, "Prefill: vectors")).to_contain_text("scale: 0 to")
        expect(chart(page, "Prefill: chat").locator(".figure")).to_contain_text("s ago")
        with server.unread_request(prompt=[101] * 100):
            expect(chart(page, "Decode: chat").locator(".figure")).to_have_text(re.compile(r"tokens/s$"))
            expect(page.locator(".progress").first).to_contain_text("Answering")
        server.complete(prompt=[102] * 100, max_tokens=1)
        expect(chart(page, "Prefill: chat").locator("path").first).to_have_attribute("d", re.compile("M.*M"))


def test_opened_by_a_host_name_with_no_keys_it_explains_itself(page):
    with Daemon(TINY, "--replicas", "1") as server:
        page.goto(server.url.replace("127.0.0.1", "server.test"))
        expect(page.get_by_role("alert")).to_contain_text("open it by its IP address")
        expect_header(page, "1 of 1 replicas serving", "good")
        expect(page.get_by_label("Message")).to_be_hidden()


def test_a_page_of_another_origin_cannot_drive_a_server_without_keys(page):
    with Daemon(TINY, "--replicas", "1") as server, Daemon(TINY, "--replicas", "1") as other:
        page.goto(f"{other.url}/health")
        blind = {"method": "POST", "mode": "no-cors", "body": json.dumps({"prompt": "a", "max_tokens": 1})}
        page.evaluate(
            "([url, options]) => fetch(url, options).then(() => 0)", [f"{server.url}/v1/completions", blind]
        )
        assert "foreign_origin" in server.log() and server.metric("requests_total", outcome="completed") == 0
