"""One request on a replica, a bounded queue, and clients that leave."""

import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from daemon import SMALL, Daemon, cpu_ticks, wait_until


@contextmanager
def request_that_hangs_up(server, **fields):
    body = json.dumps({"prompt": "1 2 3", "ignore_eos": True, **fields}).encode()
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body) + body
        )
        yield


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
        with request_that_hangs_up(server, **fields):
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
        with request_that_hangs_up(server):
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
        with request_that_hangs_up(server):
            wait_until(lambda: server.status()["waiting"] == 1)
        assert running.result().json()["choices"] == alone
    server.wait_until_idle()


def test_hundreds_of_aborts_at_random_moments_leak_nothing(server):
    pid = server.replicas()[0]["pid"]

    def abort(seed):
        rng = random.Random(seed)
        with request_that_hangs_up(server, stream=rng.random() < 0.5, prompt=[seed] * rng.randint(1, 200)):
            time.sleep(rng.choice([0, 0.001, 0.01, 0.1]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(abort, range(300)))
    server.wait_until_idle()
    assert (server.metric("requests_running"), server.metric("requests_waiting")) == (0, 0)
    assert server.complete(max_tokens=2).status_code == 200
    assert server.replicas()[0]["pid"] == pid


def test_a_wait_has_a_limit_and_a_long_one_carries_keep_alives():
    config = "max_wait_seconds = 32\nstall_seconds = 600"
    with Daemon(SMALL, "--replicas", "1", config=config) as server, ThreadPoolExecutor(2) as pool:
        with request_that_hangs_up(server):
            wait_until(lambda: server.states() == ["busy"])
            whole, streamed = (pool.submit(server.complete, stream=stream) for stream in (False, True))
            wait_until(lambda: server.status()["waiting"] == 2)
            os.kill(server.replicas()[0]["pid"], signal.SIGSTOP)
            assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (
                429,
                "queue_timeout",
            )
            lines = [line for line in streamed.result().text.splitlines() if line]
        assert lines[0].startswith(":") and "queue_timeout" in lines[-1]
