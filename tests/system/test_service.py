"""The package and its unit, under the real systemd in the two-node virtual machine."""

import json
import os
import re
import subprocess

import pytest
from guest import run_in_guest

from daemon import BINARY, ROOT, TINY


@pytest.fixture(scope="module")
def package():
    command = [ROOT / "scripts/build-deb", BINARY, ROOT / "target/deb"]
    environment = {
        **os.environ,
        "DEB_MAINTAINER": "numaserve maintainers <numaserve@example.org>",
        "DPKG_DEB_COMPRESSOR_LEVEL": "1",
    }
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


@pytest.fixture(scope="module")
def guest(package):
    return run_in_guest("service_job.sh", package, TINY, options=["--node-memory", "1G", "--systemd"])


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
        "docs/guides/service.md",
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


def test_a_reload_reads_the_secrets_again(guest):
    assert re.findall(r"^\s*HTTP/1.1 (\d+)", guest.text("new secret"), re.MULTILINE) == ["401", "200"]
    assert guest.lines("by hand") == ["Reloaded; 0 replicas replaced; revoked: agents"]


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
