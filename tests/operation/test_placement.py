"""Workers are where the plan says, and the daemon reports what the kernel did."""

import ctypes
import errno
import os
import re
import resource
import signal
import socket
import struct
from pathlib import Path

import gguf
import pytest

from daemon import (
    BAD_INPUT,
    SMALL,
    TINY,
    TINY_MODELS,
    Daemon,
    assert_refused,
    pulled,
    reported,
    run,
    wait_until,
)


@pytest.fixture(scope="module")
def server():
    """Not the shared one, whose memory has grown since it was last proved."""
    with Daemon(SMALL, "--replicas", "1", "--context", "4096") as daemon:
        yield daemon


def threads_of(pid):
    return [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]


def test_the_weights_are_anonymous_memory_marked_for_huge_pages(server):
    model, pid = pulled(SMALL), server.replicas()[0]["pid"]
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    assert model.name not in smaps
    regions = re.findall(r"^Anonymous:\s+(\d+) kB.*?^VmFlags:([^\n]*)", smaps, re.MULTILINE | re.DOTALL)
    marked = [int(size) << 10 for size, flags in regions if "hg" in flags.split()]
    # The upper bound shows that the tied output head is stored once.
    assert 0.95 < max(marked) / model.stat().st_size < 1.02


def test_each_compute_thread_has_a_cpu_of_its_own():
    with Daemon(TINY, "--replicas", "1", config="[[model]]\nthreads = 2") as server:
        [replica] = server.replicas()
        masks = [os.sched_getaffinity(thread) for thread in threads_of(replica["pid"])]
    pinned = [cpu for mask in masks if len(mask) == 1 for cpu in mask]
    siblings = {
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text() for cpu in replica["cpus"]
    }
    assert len(pinned) == len(set(pinned)) == len(siblings)
    assert set().union(*masks) == set(replica["cpus"])


def test_taskset_is_respected():
    cpu = max(os.sched_getaffinity(0))
    with Daemon(TINY, preexec_fn=lambda: os.sched_setaffinity(0, {cpu})) as server:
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
        assert (
            unbound.replicas()[0]["memory_policy"] == "default" and unbound.metric("replica_misplaced") == 1
        )
        assert "misplaced: its memory policy is default" in run("status", "--listen", unbound.address).stdout
        assert unbound.complete(max_tokens=1).status_code == 200


def test_strict_placement_refuses_to_run_unbound(tmp_path):
    config = tmp_path / "numaserve.toml"
    config.write_text('placement = "strict"\nlisten = "127.0.0.1:0"')
    result = run("serve", TINY, "--config", config, preexec_fn=forbid_memory_policy)
    assert_refused(result, BAD_INPUT, "placement is strict", "grant CAP_SYS_NICE")
    findings = reported("doctor", preexec_fn=forbid_memory_policy)["findings"]
    assert [finding["level"] for finding in findings if finding["check"] == "binding"] == ["warning"]


def test_the_proof_is_the_kernels_own_account(server):
    [replica] = server.replicas()
    rollup = Path(f"/proc/{replica['pid']}/smaps_rollup").read_text()
    kib = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", rollup)}
    assert replica["resident_bytes"] == pytest.approx(kib["Rss"] << 10, rel=0.2)
    assert replica["huge_page_ratio"] == pytest.approx(kib["AnonHugePages"] / kib["Anonymous"], abs=0.1)
    assert replica["locked_memory_ratio"] == pytest.approx(kib["Locked"] / kib["Anonymous"], abs=0.1)
    assert (replica["memory_policy"], replica["placement_problems"]) == (f"bind:{replica['nodes'][0]}", [])
    for field in ["local_memory_ratio", "huge_page_ratio", "locked_memory_ratio", "resident_bytes"]:
        assert server.metric(f"replica_{field}", replica="0") == pytest.approx(replica[field], rel=0.2)


def forbid_locking():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    drop_from_bounding_set, lock_any_amount = 24, 14
    ctypes.CDLL(None).prctl(drop_from_bounding_set, lock_any_amount, 0, 0, 0)  # only root has it to drop


def test_a_lock_that_was_refused_is_not_claimed():
    with Daemon(SMALL, "--replicas", "1", preexec_fn=forbid_locking) as server:
        assert server.replicas()[0]["locked_memory_ratio"] == 0
    findings = reported("doctor", preexec_fn=forbid_locking)["findings"]
    assert any("LimitMEMLOCK" in (finding["fix"] or "") for finding in findings)


def test_a_thread_that_is_moved_is_noticed():
    with Daemon(TINY, "--replicas", "2", config="placement_check_seconds = 1") as server:
        first, second = server.replicas()
        assert first["cpus_bound"] and server.metric("replica_misplaced") == 0
        os.sched_setaffinity(threads_of(first["pid"])[-1], second["cpus"])
        wait_until(lambda: not server.replicas()[0]["cpus_bound"])
        assert [server.metric("replica_misplaced", replica=id) for id in "01"] == [1, 0]
        assert server.replicas()[0]["pid"] == first["pid"] and "replica 0 is misplaced" in server.log()


def test_threads_that_are_crowded_onto_one_cpu_are_noticed():
    with Daemon(TINY, "--replicas", "1", config="placement_check_seconds = 1") as server:
        [replica] = server.replicas()
        for thread in threads_of(replica["pid"]):
            os.sched_setaffinity(thread, replica["cpus"][:1])
        [problem] = wait_until(lambda: server.replicas()[0]["placement_problems"])
        assert problem.startswith("no thread may run on CPU")


def test_under_strict_placement_a_moved_worker_finishes_its_request_and_is_replaced():
    own, *_, other = sorted(os.sched_getaffinity(0))
    config = f'placement = "strict"\nplacement_check_seconds = 1\n[[model]]\ncpus = [{own}]'
    with Daemon(SMALL, config=config) as server:
        pid, stream = server.replicas()[0]["pid"], server.endless_stream(max_tokens=200)
        next(stream)
        os.sched_setaffinity(pid, {other})
        assert list(stream)[-1].choices[0].finish_reason == "length"
        wait_until(lambda: server.replicas()[0]["last_failure"] == "misplaced")
        server.wait_until_idle()
        assert server.replicas()[0]["pid"] != pid and server.replicas()[0]["cpus_bound"]


def test_a_worker_that_starts_after_a_reload_is_bound_to_its_own_cpus():
    config = "queue = 5"
    with Daemon(TINY, "--replicas", "2", config=config) as server:
        assert server.reload(config).returncode == 0
        for replica in server.replicas():
            os.kill(replica["pid"], signal.SIGKILL)
        wait_until(lambda: server.metric("replica_restarts_total") == 2 and server.states() == ["idle"] * 2)
        for replica in server.replicas():
            assert set().union(*map(os.sched_getaffinity, threads_of(replica["pid"]))) == set(replica["cpus"])
            assert replica["placement_problems"] == []


def test_each_phase_has_its_threads_and_the_router_keeps_off_decode():
    config = "[[model]]\nreplicas = 1\nthreads = 1\nprefill_threads = 2"
    with Daemon(SMALL, config=config) as server:
        [replica], router_cpus = server.replicas(), os.sched_getaffinity(server.process.pid)
        assert (replica["prefill_threads"], replica["decode_threads"]) == (2, 1)
        for _ in range(2):
            answer = server.complete("Paris is in France. " * 20 + "The capital of France is", max_tokens=3)
            assert "Paris" in answer.json()["choices"][0]["text"]
        decode_cpus = os.sched_getaffinity(replica["pid"])
        assert len(decode_cpus) == 1 and not decode_cpus & router_cpus


def test_several_models_are_chosen_by_name_or_alias():
    config = f"""
        [[model]]
        source = "{TINY}"
        name = 'odd "name" \\'
        replicas = 1
        [[model]]
        source = "{SMALL}"
        aliases = ["gpt-4o"]
        replicas = 1
    """
    with Daemon(config=config) as server:
        odd = 'odd "name" \\'
        first, second = server.replicas()
        assert [model.id for model in server.client.models.list()] == [odd, SMALL]
        assert (first["model"], second["model"]) == (odd, SMALL)
        for name, model, replica in [(None, odd, "0"), ("llama", odd, "0"), ("GPT-4o", SMALL, "1")]:
            answer = server.complete(model=name, max_tokens=1)
            assert (answer.json()["model"], answer.headers["x-numaserve-replica"]) == (model, replica)
        counts = [server.metric("requests_total", model=model, outcome="completed") for model in (odd, SMALL)]
        assert counts == [2, 1]
        missing = server.complete(model="other")
        assert missing.status_code == 404 and SMALL in missing.json()["error"]["message"]


def test_what_runs_is_what_was_planned():
    arguments = [TINY_MODELS / "qwen35moe.gguf", "--replicas", "2"]
    fields = ["id", "model", "nodes", "cpus", "context", "prefill_threads", "decode_threads"]
    with Daemon(*arguments) as server:
        for planned, running in zip(reported("plan", *arguments)["replicas"], server.replicas(), strict=True):
            assert [planned[field] for field in fields] == [running[field] for field in fields]


def test_status_is_a_table_or_says_that_nothing_runs(server):
    [replica] = server.replicas()
    heading, row, *_ = run("status", "--listen", server.address).stdout.splitlines()
    assert heading.split()[:4] == ["REPLICA", "MODEL", "STATE", "PID"]
    assert row.split()[:4] == ["0", SMALL, "idle", str(replica["pid"])] and "100.0%" in row
    assert reported("status", "--listen", server.address)["replicas"][0]["pid"] == replica["pid"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert_refused(run("status", "--listen", address), 1, address, "--listen")


@pytest.mark.parametrize("name", ["mixtral", "grids", "low-bits"])
def test_the_share_of_weights_that_our_kernels_lack_is_told(name):
    path = TINY_MODELS / f"{name}.gguf"
    tensors = gguf.GGUFReader(path).tensors
    lacking = [one for one in tensors if one.tensor_type.name == "IQ1_S" and one.name != "token_embd.weight"]
    wanted = sum(one.n_bytes for one in lacking) / sum(one.n_bytes for one in tensors)
    replica = reported("plan", path)["replicas"][0]
    assert replica["weights_left_to_llama_cpp"] == pytest.approx(wanted, abs=0.003)
    with Daemon(path, "--replicas", "1") as server:
        assert ("weights_left_to_llama_cpp=" in server.log()) == bool(lacking)
    if lacking:
        assert "kernels lack" in " ".join(replica["reasons"])
        [finding] = [one for one in reported("doctor", path)["findings"] if one["check"] == "formats"]
        assert finding["level"] == "warning" and "% of mixtral" in finding["found"]
