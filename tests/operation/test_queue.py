"""The queue in front of real workers, with clients that leave and workers that die."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from daemon import SMALL, Daemon, cpu_ticks, wait_until


def test_a_burst_of_ten_on_two_replicas_and_four_places_serves_six_and_refuses_four():
    def ask(_):
        return server.complete(max_tokens=60, ignore_eos=True)

    with Daemon(SMALL, "--replicas", "2", "--queue", "4") as server, ThreadPoolExecutor(10) as pool:
        first, second = (set(replica["cpus"]) for replica in server.replicas())
        assert first and second and not first & second
        answers = [future.result() for future in as_completed([pool.submit(ask, n) for n in range(10)])]

    # In order of completion: every refusal came before any answer.
    assert [response.status_code for response in answers] == [429] * 4 + [200] * 6
    # A worker refuses a second request with an error, so six whole answers mean that none overlapped.
    assert [response.json()["usage"]["completion_tokens"] for response in answers[4:]] == [60] * 6
    assert {response.headers["x-numaserve-replica"] for response in answers[4:]} == {"0", "1"}


def test_hanging_up_stops_the_worker_in_prefill_and_in_decode(server):
    pid = server.replicas()[0]["pid"]
    long_prompt = list(range(5000, 8900))
    for fields in [{"prompt": long_prompt, "stream": True}, {"stream": True}, {}]:
        cancelled, ticks = server.metric("requests_total", outcome="cancelled"), cpu_ticks(pid)
        with server.unread_request(**fields):
            wait_until(lambda ticks=ticks: server.states() == ["busy"] and cpu_ticks(pid) > ticks + 30)
        server.wait_until_idle()
        assert server.metric("requests_total", outcome="cancelled") == cancelled + 1
        if "prompt" in fields:
            usage = server.complete(long_prompt[:2000], max_tokens=1).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] < 1900, "the prefill ran on"
    assert server.replicas()[0]["pid"] == pid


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


def test_a_request_whose_worker_dies_in_prefill_is_answered_by_another():
    with Daemon(SMALL, "--replicas", "2") as server, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.complete, list(range(100, 700)), max_tokens=2)
        [first] = wait_until(lambda: [replica for replica in server.replicas() if replica["state"] == "busy"])
        ticks = cpu_ticks(first["pid"])
        wait_until(lambda: cpu_ticks(first["pid"]) > ticks + 5)
        os.kill(first["pid"], signal.SIGKILL)
        assert answer.result().json()["choices"][0]["finish_reason"] == "length"
        assert answer.result().headers["x-numaserve-replica"] == str(1 - first["id"])
        assert server.metric("retried_requests_total") == 1
