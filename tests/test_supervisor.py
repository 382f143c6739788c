"""Workers are placed, restarted and ended as promised."""

import ctypes
import errno
import os
import re
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from daemon import SMALL, Daemon, cpu_ticks, is_running, pulled, wait_until


def test_the_weights_are_anonymous_memory_marked_for_huge_pages(server):
    model, pid = pulled(SMALL), server.replicas()[0]["pid"]
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    assert model.name not in smaps
    regions = re.findall(r"^Anonymous:\s+(\d+) kB.*?^VmFlags:([^\n]*)", smaps, re.MULTILINE | re.DOTALL)
    marked = [int(size) << 10 for size, flags in regions if "hg" in flags.split()]
    # The upper bound shows that the tied output head is stored once.
    assert 0.95 < max(marked) / model.stat().st_size < 1.02


def test_each_compute_thread_has_a_cpu_of_its_own(server):
    [replica] = server.replicas()
    masks = [os.sched_getaffinity(int(task.name)) for task in Path(f"/proc/{replica['pid']}/task").iterdir()]
    pinned = [cpu for mask in masks if len(mask) == 1 for cpu in mask]
    siblings = {
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text() for cpu in replica["cpus"]
    }
    assert len(pinned) == len(set(pinned)) == len(siblings)
    assert set().union(*masks) == set(replica["cpus"])


def test_an_idle_daemon_uses_no_cpu(server):
    def ticks_in(seconds):
        before = sum(map(cpu_ticks, pids))
        time.sleep(seconds)
        return sum(map(cpu_ticks, pids)) - before

    pids = [server.process.pid, server.replicas()[0]["pid"]]
    server.complete(max_tokens=4)
    wait_until(lambda: ticks_in(0.5) == 0, 10)
    assert ticks_in(3) == 0


def test_taskset_is_respected():
    cpu = max(os.sched_getaffinity(0))
    with Daemon(SMALL, preexec_fn=lambda: os.sched_setaffinity(0, {cpu})) as server:
        assert [replica["cpus"] for replica in server.replicas()] == [[cpu]]


def forbid_memory_policy():
    """As Docker does by default: a seccomp filter answers EPERM to set_mempolicy."""
    load_call, if_equal, answer, set_mempolicy = 0x20, 0x15, 0x06, 238
    refuse, allow = 0x50000 | errno.EPERM, 0x7FFF0000
    steps = [
        (load_call, 0, 0, 0),
        (if_equal, 0, 1, set_mempolicy),
        (answer, 0, 0, refuse),
        (answer, 0, 0, allow),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0) == 0


def test_status_never_claims_a_binding_that_was_forbidden(server):
    assert server.replicas()[0]["memory_bound"] is True
    with Daemon(SMALL, "--replicas", "1", preexec_fn=forbid_memory_policy) as unbound:
        assert unbound.replicas()[0]["memory_bound"] is False and "grant CAP_SYS_NICE" in unbound.log()
        assert unbound.complete(max_tokens=1).status_code == 200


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


def test_a_worker_that_will_not_stop_is_replaced():
    with Daemon(SMALL, "--replicas", "1") as server:
        pid = server.replicas()[0]["pid"]
        with server.endless_stream() as stream:
            next(stream)
            os.kill(pid, signal.SIGSTOP)
        server.wait_until_idle()
        assert not is_running(pid) and server.complete(max_tokens=2).status_code == 200


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_and_waiting_requests_finish(stop):
    with Daemon(SMALL, "--replicas", "1", start_new_session=True) as server, ThreadPoolExecutor(1) as pool:
        pid, stream = server.replicas()[0]["pid"], server.endless_stream(max_tokens=200)
        waiting = pool.submit(server.complete, max_tokens=3)
        wait_until(lambda: server.status()["waiting"] == 1)
        os.killpg(server.process.pid, stop)  # to the group, as a terminal sends it
        wait_until(lambda: "finishing open requests" in server.log())
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert waiting.result().json()["usage"]["completion_tokens"] == 3
        assert server.process.wait(30) == 0 and not is_running(pid)
        assert [path.name for path in Path(server.folder.name).iterdir()] == ["log"]
        with pytest.raises(httpx.TransportError):
            server.http.get("/ready")


def test_draining_has_a_deadline_and_the_client_is_told(tmp_path):
    config = tmp_path / "numaserve.toml"
    config.write_text("drain_seconds = 1")
    with Daemon(SMALL, "--config", config) as server:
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
