"""Workers are watched, restarted and ended as promised."""

import contextlib
import ctypes
import os
import re
import resource
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import openai
import pytest

from daemon import SMALL, STAND_INS, TINY, Daemon, cpu_ticks, is_running, wait_until

SLOW_TO_LOAD = STAND_INS / "qwen3.5-35b-a3b.gguf"


def test_an_idle_daemon_uses_no_cpu(server):
    def ticks_in(seconds):
        before = sum(map(cpu_ticks, pids))
        time.sleep(seconds)
        return sum(map(cpu_ticks, pids)) - before

    pids = [server.process.pid, server.replicas()[0]["pid"]]
    server.complete(max_tokens=4)
    wait_until(lambda: ticks_in(0.5) == 0, 10)
    assert ticks_in(3) <= 2, "a probe may tip each process over a tick"


def test_a_killed_worker_fails_its_stream_and_comes_back_ever_more_slowly():
    with Daemon(SMALL, "--replicas", "1") as server:
        for _ in range(3):
            pid, stream = server.replicas()[0]["pid"], server.endless_stream()
            next(stream)
            os.kill(pid, signal.SIGKILL)
            with pytest.raises(openai.APIError, match="the replica stopped"):
                list(stream)
            assert server.http.get("/ready").status_code == server.complete().status_code == 503
            assert server.http.get("/health").status_code == 200
            server.wait_until_idle()
        assert server.complete(max_tokens=2).status_code == 200
        assert re.findall(r"SIGKILL.*restarting it in (\S+)", server.log()) == ["250ms", "500ms", "1s"]
        assert server.metric("replica_restarts_total", replica="0") == 3
        assert server.replicas()[0]["last_failure"] == "killed"


def test_a_worker_that_will_not_stop_is_replaced():
    with Daemon(SMALL, "--replicas", "1", config="stall_seconds = 2") as server:
        pid = server.replicas()[0]["pid"]
        with server.endless_stream() as stream:
            next(stream)
            os.kill(pid, signal.SIGSTOP)
        server.wait_until_idle()
        assert not is_running(pid) and server.complete(max_tokens=2).status_code == 200


def test_a_worker_that_froze_while_idle_keeps_no_request_from_its_sibling():
    with Daemon(TINY, "--replicas", "2", config="stall_seconds = 600") as server:
        prompt = "The same prompt every time. " * 20
        frozen = int(server.complete(prompt, max_tokens=1).headers["x-numaserve-replica"])
        os.kill(server.replicas()[frozen]["pid"], signal.SIGSTOP)
        server.http.timeout = 30
        for _ in range(4):
            assert server.complete(prompt, max_tokens=1).headers["x-numaserve-replica"] == str(1 - frozen)
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(lambda _: server.complete(prompt, max_tokens=50, ignore_eos=True), range(30))
            assert {answer.status_code for answer in answers} == {200}
        assert server.metric("replica_restarts_total") == 0


def test_a_request_outlasts_the_only_worker_if_that_froze_while_idle():
    with Daemon(TINY, "--replicas", "1", config="stall_seconds = 2") as server:
        os.kill(server.replicas()[0]["pid"], signal.SIGSTOP)
        assert server.complete(max_tokens=1).status_code == 200
        assert server.metric("retried_requests_total") == server.metric("replica_restarts_total") == 1


def test_a_worker_that_passes_probes_but_makes_no_progress_is_replaced():
    seize, interrupt = 0x4206, 0x4207
    with Daemon(SMALL, "--replicas", "1", config="stall_seconds = 2") as server:
        pid, stream = server.replicas()[0]["pid"], server.endless_stream()
        next(stream)
        # A tracer can stop the computing thread alone.
        assert all(ctypes.CDLL(None).ptrace(request, pid, None, None) == 0 for request in (seize, interrupt))
        assert os.WIFSTOPPED(os.waitpid(pid, 0)[1])
        too_long = server.complete([1] * 9000)
        assert too_long.json()["error"]["code"] == "context_length_exceeded", "the worker still answers"
        with pytest.raises(openai.APIError, match="the replica stopped"):
            list(stream)
        assert os.WTERMSIG(os.waitpid(pid, 0)[1]) == signal.SIGKILL
        server.wait_until_idle()
        assert server.replicas()[0]["last_failure"] == "stalled"


@pytest.mark.parametrize(("kernels", "tokens"), [("auto", 2400), ("off", 1200)])
def test_a_long_prompt_is_slow_and_not_dead(kernels, tokens):
    with (
        Daemon(SMALL, "--replicas", "1", "--kernels", kernels, config="stall_seconds = 1") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        answer = pool.submit(server.complete, list(range(100, 100 + tokens)), max_tokens=1)
        while wait([answer], timeout=0.2).not_done:
            assert server.http.get("/health", timeout=5).status_code == 200
        assert answer.result().status_code == 200 and server.metric("replica_restarts_total") == 0


def loading_worker(server, but=None):
    def frozen():
        [replica] = server.replicas()
        if replica["pid"] not in (None, but):
            os.kill(replica["pid"], signal.SIGSTOP)
            assert server.states() == ["loading"]
            return replica["pid"]

    return wait_until(frozen)


def test_a_load_gets_time_while_it_advances_and_a_stalled_one_is_tried_again():
    with Daemon(SLOW_TO_LOAD, "--replicas", "1", config="stall_seconds = 2", wait=False) as server:
        stalled = loading_worker(server)
        slow = loading_worker(server, but=stalled)
        assert not is_running(stalled) and server.replicas()[0]["last_failure"] == "stalled"
        for _ in range(20):
            time.sleep(0.2)
            assert server.http.get("/ready").status_code == 503
            os.kill(slow, signal.SIGCONT)
            time.sleep(0.01)
            os.kill(slow, signal.SIGSTOP)
        os.kill(slow, signal.SIGCONT)
        server.wait_until_idle()
        assert server.replicas()[0]["pid"] == slow


def test_a_worker_that_aborts_while_loading_shows_its_last_lines():
    with Daemon(SLOW_TO_LOAD, "--replicas", "1", wait=False) as server:
        pid = loading_worker(server)
        Path(f"/proc/{pid}/fd/2").write_text("GGML_ASSERT(example) failed\n")
        os.kill(pid, signal.SIGABRT)
        os.kill(pid, signal.SIGCONT)
        assert server.process.wait(30) == 1
        assert re.search(r"cannot load .*SIGABRT.*GGML_ASSERT\(example\) failed", server.log())


def test_a_crash_loop_backs_off_while_the_other_replica_serves(tmp_path):
    model = Path(shutil.copy(TINY, tmp_path))
    with Daemon(model, "--replicas", "2") as server:
        model.write_bytes(TINY.read_bytes().replace(b"llama", b"yeti!", 1))
        os.kill(server.replicas()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: "restarting it in 2s" in server.log())
        assert re.findall(r"has been written to.* in (\S+)", server.log())[:3] == ["500ms", "1s", "2s"]
        assert "cannot be loaded anew" in server.log() and "architecture: 'yeti!'" in server.log()
        assert server.complete(max_tokens=2).headers["x-numaserve-replica"] == "1"
        shutil.copy(TINY, model)
        server.wait_until_idle()


def test_one_replicas_failed_first_load_leaves_the_other_its_chance():
    with Daemon(SLOW_TO_LOAD, "--replicas", "2", wait=False) as server:
        os.kill(wait_until(lambda: server.replicas()[0]["pid"]), signal.SIGABRT)
        server.wait_until_idle()
        assert [replica["last_failure"] for replica in server.replicas()] == ["exited", None]


def test_running_out_of_descriptors_condemns_no_worker():
    with Daemon(TINY, "--replicas", "1", config="stall_seconds = 1") as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.ExitStack() as connections:
            for _ in range(100):
                connections.enter_context(socket.create_connection(server.address.split(":")))
            wait_until(lambda: len(os.listdir(f"/proc/{server.process.pid}/fd")) == 64)
            assert server.complete(max_tokens=1).json()["error"]["code"] == "too_many_connections"
            time.sleep(2.5)
        wait_until(lambda: server.complete(max_tokens=1).status_code == 200)
        assert server.metric("replica_restarts_total") == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_and_waiting_requests_finish(stop):
    slowly = "[[model]]\nspeculation = 'off'"
    with (
        Daemon(SMALL, "--replicas", "1", config=slowly, start_new_session=True) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        pid, stream = server.replicas()[0]["pid"], server.endless_stream(max_tokens=200)
        waiting = pool.submit(server.complete, max_tokens=3)
        wait_until(lambda: server.status()["waiting"] == 1)
        os.killpg(server.process.pid, stop)  # to the group, as a terminal sends it
        wait_until(lambda: "finishing open requests" in server.log())
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert waiting.result().json()["usage"]["completion_tokens"] == 3
        assert server.process.wait(30) == 0 and not is_running(pid)
        assert {path.name for path in Path(server.folder.name).iterdir()} == {"log", server.config.name}
        with pytest.raises(httpx.TransportError):
            server.http.get("/ready")


def test_draining_has_a_deadline_and_the_client_is_told():
    with Daemon(SMALL, config="drain_seconds = 1") as server:
        stream = server.endless_stream()
        server.terminate()
        with pytest.raises(openai.APIError, match="the replica stopped"):
            list(stream)
        assert server.process.wait(30) == 0


def test_no_worker_outlives_a_killed_daemon():
    with Daemon(SMALL, "--replicas", "2") as server, server.endless_stream():
        pids = [replica["pid"] for replica in server.replicas()]
        assert all(map(is_running, pids))
        server.process.kill()
        wait_until(lambda: not any(map(is_running, pids)), 10)
        with Daemon(TINY, environment={"TMPDIR": server.folder.name}) as successor:
            assert successor.complete(max_tokens=1).status_code == 200


def test_a_slow_load_extends_the_timeout_and_a_stopped_worker_starves_no_watchdog():
    def hears(word):
        heard.append(manager.recv(4096).decode())
        return word in heard[-1]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        name, heard = f"numaserve-test-{os.getpid()}", []
        manager.bind(f"\0{name}")
        manager.settimeout(60)
        environment = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "4000000"}
        with Daemon(SMALL, "--replicas", "1", environment=environment, wait=False) as server:
            os.kill(worker := wait_until(lambda: server.replicas()[0]["pid"]), signal.SIGSTOP)
            for word in ["Loading: 0 of 1 replicas ready\nEXTEND_TIMEOUT_USEC=", "WATCHDOG=1"] * 2:
                wait_until(lambda word=word: hears(word))
            assert (
                "READY=1" not in "".join(heard)
                and b"NOTIFY" not in Path(f"/proc/{worker}/environ").read_bytes()
            )
            os.kill(worker, signal.SIGCONT)
            wait_until(lambda: hears("READY=1"))
            assert server.complete(max_tokens=1).status_code == 200
            server.terminate()
            wait_until(lambda: hears("STOPPING=1"))
