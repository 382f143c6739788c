"""One request on a replica, a bounded queue, and clients that leave."""

import contextlib
import os
import random
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
from served import haproxy

from daemon import SMALL, TINY, Daemon, cpu_ticks, peak_bytes, wait_until


def test_a_burst_of_ten_on_two_replicas_and_four_places_serves_six_and_refuses_four():
    def ask(_):
        response = server.complete(max_tokens=150, ignore_eos=True)
        return response, time.monotonic()

    with Daemon(SMALL, "--replicas", "2", "--queue", "4") as server, ThreadPoolExecutor(10) as pool:
        first, second = (set(replica["cpus"]) for replica in server.replicas())
        assert first and second and not first & second
        answers = [future.result() for future in as_completed([pool.submit(ask, n) for n in range(10)])]

    # In order of completion: every refusal came before any answer.
    assert [response.status_code for response, _ in answers] == [429] * 4 + [200] * 6
    for response, _ in answers[:4]:
        assert 1 <= int(response.headers["retry-after"]) <= 60
        assert response.json()["error"]["code"] == "queue_full"
    # A worker refuses a second request with an error, so six whole answers mean that none overlapped.
    assert [response.json()["usage"]["completion_tokens"] for response, _ in answers[4:]] == [150] * 6
    assert {response.headers["x-numaserve-replica"] for response, _ in answers[4:]} == {"0", "1"}


def test_hanging_up_stops_the_worker_in_prefill_and_in_decode(server):
    pid = server.replicas()[0]["pid"]
    long_prompt = list(range(100, 4000))
    for fields in [{"prompt": long_prompt, "stream": True}, {"stream": True}, {}]:
        cancelled, ticks = server.metric("requests_total", outcome="cancelled"), cpu_ticks(pid)
        with server.unread_request(**fields):
            wait_until(lambda ticks=ticks: server.states() == ["busy"] and cpu_ticks(pid) > ticks + 30)
        server.wait_until_idle()
        assert server.metric("requests_total", outcome="cancelled") == cancelled + 1
        if "prompt" in fields:
            usage = server.complete(long_prompt, max_tokens=1).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] < 3000, "the prefill ran on"
    assert server.replicas()[0]["pid"] == pid


def test_a_replica_is_not_offered_again_until_its_worker_has_really_stopped(server):
    pid = server.replicas()[0]["pid"]
    with ThreadPoolExecutor(1) as pool:
        with server.unread_request():
            wait_until(lambda: server.states() == ["busy"])
            waiting = pool.submit(server.complete, max_tokens=2)
            wait_until(lambda: server.status()["waiting"] == 1)
            os.kill(pid, signal.SIGSTOP)
        try:
            wait_until(lambda: server.states() == ["stopping"])
            time.sleep(0.5)
            assert (server.states(), server.status()["waiting"]) == (["stopping"], 1)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert waiting.result().status_code == 200


def test_a_waiting_client_that_leaves_does_not_disturb_the_running_one(server):
    _, alone = (server.complete(max_tokens=120, ignore_eos=True).json()["choices"] for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.complete, max_tokens=120, ignore_eos=True)
        wait_until(lambda: server.states() == ["busy"])
        with server.unread_request():
            wait_until(lambda: server.status()["waiting"] == 1)
        assert running.result().json()["choices"] == alone
    server.wait_until_idle()


def test_hundreds_of_aborts_at_random_moments_leak_nothing(server):
    pid = server.replicas()[0]["pid"]

    def abort(seed):
        rng = random.Random(seed)
        with server.unread_request(stream=rng.random() < 0.5, prompt=[seed] * rng.randint(1, 200)):
            time.sleep(rng.choice([0, 0.001, 0.01, 0.1]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(abort, range(300)))
    server.wait_until_idle()
    assert (server.metric("requests_running"), server.metric("requests_waiting")) == (0, 0)
    assert server.complete(max_tokens=2).status_code == 200
    assert server.replicas()[0]["pid"] == pid


def test_streams_outlast_a_proxys_idle_timeout_while_they_wait_and_prefill_and_a_wait_has_a_limit():
    def through_proxy(**fields):
        body = {"prompt": "1", "max_tokens": 1, **fields}
        return pool.submit(httpx.post, f"{proxy}/v1/completions", json=body, timeout=300, trust_env=False)

    def lines(answer):
        return [line for line in answer.result().text.splitlines() if line]

    with (
        Daemon(SMALL, "--replicas", "1", config="max_wait_seconds = 22\nstall_seconds = 600") as server,
        haproxy([server.url], idle_seconds=19) as proxy,
        ThreadPoolExecutor(4) as pool,
    ):
        pid = server.replicas()[0]["pid"]
        in_prefill = through_proxy(prompt=list(range(100, 3100)), stream=True)
        wait_until(lambda: server.states() == ["busy"])
        streamed, silent, direct = through_proxy(stream=True), through_proxy(), pool.submit(server.complete)
        wait_until(lambda: server.status()["waiting"] == 3)
        os.kill(pid, signal.SIGSTOP)
        assert silent.result().status_code == 504, "the proxy's timeout is real"
        assert (direct.result().status_code, direct.result().json()["error"]["code"]) == (
            429,
            "queue_timeout",
        )
        assert "queue_timeout" in lines(streamed)[-1]
        os.kill(pid, signal.SIGCONT)
        assert lines(in_prefill)[0].startswith(":") and lines(in_prefill)[-1] == "data: [DONE]"


def test_what_cannot_start_in_time_is_refused_at_once_with_a_status_code():
    with Daemon(SMALL, "--replicas", "1", "--context", "8192", config="max_wait_seconds = 10") as server:
        assert server.complete(max_tokens=30, ignore_eos=True).status_code == 200
        with server.endless_stream():
            for stream in (False, True):
                refusal = server.complete(stream=stream)
                assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "queue_too_long")
                assert 1 <= int(refusal.headers["retry-after"]) <= 60
        server.wait_until_idle()
        with server.endless_stream(max_tokens=30):
            assert server.complete(max_tokens=1).status_code == 200


def test_the_queue_is_bounded_in_bytes():
    padding = {"user": "x" * 600_000}
    with (
        Daemon(SMALL, "--replicas", "1", config="queue_mib = 1") as server,
        server.endless_stream(),
        server.unread_request(max_tokens=1, **padding),
    ):
        wait_until(lambda: server.status()["waiting"] == 1)
        assert server.complete(**padding).json()["error"]["code"] == "queue_full"


def test_a_client_that_stops_reading_holds_no_replica_and_the_context_ends_its_answer():
    # Every chunk repeats the name, so the answer overflows any socket's buffers.
    config = f"[[model]]\nname = '{'n' * 50_000}'"
    with Daemon(TINY, "--replicas", "1", "--context", "1024", config=config) as server:
        with server.unread_request(stream=True, logit_bias={"65": 100}) as connection:
            wait_until(lambda: server.metric("requests_total", outcome="completed") == 1)
            assert server.complete(max_tokens=1).status_code == 200
            received = bytearray()
            while b"[DONE]" not in received[-100:]:
                received += connection.recv(1 << 20)
        assert len(received) > 40 << 20 and b'"finish_reason":"length"' in received[-60_000:]


def test_a_request_keeps_its_replica_across_probes_and_a_neighbours_restart():
    with (
        Daemon(SMALL, "--replicas", "2", config="stall_seconds = 2") as server,
        ThreadPoolExecutor(4) as pool,
        server.endless_stream() as stream,
    ):
        held = int(stream.response.headers["x-numaserve-replica"])
        os.kill(server.replicas()[1 - held]["pid"], signal.SIGKILL)
        answers = list(pool.map(lambda _: server.complete(max_tokens=20), range(12)))
        assert {answer.headers["x-numaserve-replica"] for answer in answers} == {str(1 - held)}
        assert server.states()[held] == "busy" and server.metric("replica_restarts_total") == 1


def test_five_thousand_waiting_streams_take_under_150_mb_and_health_still_answers():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    arguments = [SMALL, "--replicas", "1", "--queue", "5000"]
    with Daemon(*arguments, config="[[model]]\nthreads = 1") as server, contextlib.ExitStack() as streams:
        streams.enter_context(server.endless_stream())
        for number in range(5000):
            prompt = f"{number} " + "Tell me about the weather. " * 20
            last = streams.enter_context(server.unread_request(prompt=prompt, stream=True, max_tokens=8))
        wait_until(lambda: server.status()["waiting"] == 5000)
        assert server.complete().json()["error"]["code"] == "queue_full"
        assert last.recv(100).startswith(b"HTTP/1.1 200"), "by now, every stream has opened"
        assert server.http.get("/health", timeout=5).status_code == 200
        print(f"peak {peak_bytes(server.process.pid) / 1e6:.0f} MB")
        assert server.status()["waiting"] == 5000 and peak_bytes(server.process.pid) < 150e6
