"""The package and its unit, under the real systemd in the two-node virtual machine."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from guest import run_in_guest

from daemon import BINARY, ROOT, SMALL, TINY, Daemon, wait_until


@pytest.fixture(scope="module")
def package():
    command = [ROOT / "scripts/build-deb", BINARY, ROOT / "target/deb"]
    environment = {**os.environ, "DEB_MAINTAINER": "numaserve maintainers <numaserve@example.org>"}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


@pytest.fixture(scope="module")
def guest(package):
    return run_in_guest("service_job.sh", package, TINY, options=["--systemd"])


def test_lintian_has_no_errors_and_the_manual_is_there(package):
    result = subprocess.run(["lintian", package], capture_output=True, text=True, check=False)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    files = subprocess.run(["dpkg", "--contents", package], capture_output=True, text=True, check=True).stdout
    for name in [
        "man1/numaserve.1.gz",
        "man1/numaserve-reload.1.gz",
        "completions/numaserve",
        "_numaserve",
        "docs/service.md",
    ]:
        assert f"/{name}\n" in files


def test_the_unit_is_hardened_and_both_replicas_answer_bound(guest):
    print(*guest.lines("security"))
    assert float(re.search(r"\d+\.\d", guest.lines("security")[0])[0]) <= 2.0
    assert (guest.lines("installed"), guest.lines("user")) == (["inactive"], ["numaserve"])
    assert "200 OK" in guest.text("at once") and "401" in guest.text("wrong key")
    replicas = guest.replicas("started")
    assert [(one["memory_policy"], one["sockets"], one["placement_problems"]) for one in replicas] == [
        ("bind:0", [0], []),
        ("bind:1", [1], []),
    ]
    assert sorted(re.findall(r"x-numaserve-replica: (\d)", guest.text("both"))) == ["0", "1"]
    assert guest.text("both").count("200 OK") == 2 and guest.lines("text") == [
        "Serving: 2 of 2 replicas ready"
    ]
    assert [json.loads(line)["MESSAGE"] for line in guest.lines("journal")] == ["request completed"] * 3


def test_a_reload_waits_for_its_result_and_is_not_for_other_users(guest):
    assert [replica["context"] for replica in guest.replicas("reloaded")] == [400, 400]
    assert guest.lines("bad reload") == ["failed, active"] and "only root and" in guest.text("stranger")


def test_a_killed_worker_costs_no_restart_and_a_hung_daemon_does(guest):
    assert guest.lines("after the kill") == ["1 0"] and len(guest.lines("hung")) == 1


def test_an_upgrade_restarts_it_and_keeps_its_caches(guest):
    assert guest.lines("upgraded") == ["1 active"] and int(guest.text("cached")) > 0


def test_a_stop_in_mid_stream_lets_the_stream_complete(guest):
    assert (guest.lines("done before the stop"), guest.lines("stopped")) == (["0"], ["success"])
    assert '"predicted_n":390' in guest.text("stream") and "data: [DONE]" in guest.text("stream")


def test_in_systemds_socket_clients_wait_out_a_start_and_a_restart(guest):
    assert guest.text("activated").count("200 OK") == 11


def test_a_purge_stops_it_and_removes_the_saved_prompts(guest):
    assert guest.lines("purged") == [""]


def test_a_bad_config_is_not_tried_again(guest):
    assert guest.lines("bad config") == ["failed 78 0"]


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
