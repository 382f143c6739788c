"""`numaserve bench`: what it reports and what it leaves behind, never how fast anything is."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from daemon import BINARY, ROOT, SMALL, is_running, pulled, run, wait_until

FIXTURE = json.loads((ROOT / "daemon/bench/tests/fixtures/report-v1.json").read_text())

# Computes nothing, and claims 100 tokens a second: with -rtr, 200 in prefill and 50 in decode.
MOCK_PEER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

if "--help" in sys.argv:
    sys.exit(print("--model F\\n--host H\\n--port N\\n--threads N\\n--ctx-size N\\n-rtr"))
assert "LLAMA_ARG_THREADS" not in os.environ
open("llama.log", "w").close()
repacked, skipped = "-rtr" in sys.argv, int(os.environ.get("SKIPPED_TOKENS", 0))

class Handler(BaseHTTPRequestHandler):
    def do_GET(self, answer={}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt, new = len(request["prompt"]) - skipped, request["max_tokens"]
        self.do_GET({"timings": {
            "prompt_n": prompt, "prompt_ms": prompt * (5 if repacked else 10),
            "predicted_n": new, "predicted_ms": (new - 1) * (20 if repacked else 10),
        }})

HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@pytest.fixture
def peer(tmp_path):
    path = tmp_path / "llama-server"
    path.write_text(f"#!{sys.executable}\n{MOCK_PEER}")
    path.chmod(0o755)
    return path


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return children + [further for child in children for further in descendants(child)]


def test_a_race_reports_every_figure(peer):
    arguments = ["--depth", "16,32", "--rounds", "2", "--against", f"./{peer.name}", "--profile", "--json"]
    result = run("bench", SMALL, *arguments, cwd=peer.parent, env={**os.environ, "LLAMA_ARG_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert list(peer.parent.iterdir()) == [peer], "a peer's log is not left here"
    report = json.loads(result.stdout)

    assert report["version"] == FIXTURE["version"] and report.keys() >= FIXTURE.keys()
    assert 0 < report["check"]["decode_divergence"] < report["check"]["limit"]
    assert (report["barriers"] is None) == (len(report["compute_cpus"]) == 1)
    assert [server["name"] for server in report["servers"]] == ["numaserve", "peer 1", "peer 1 -rtr"]
    weights = pulled(SMALL).stat().st_size
    assert report["servers"][0]["peak_memory_bytes"] > weights, "the worker is counted"

    figures = report["figures"]
    order = [(figure["depth"], figure["phase"]) for figure in figures]
    assert order == [(16, "prefill"), (16, "decode"), (32, "prefill"), (32, "decode")]
    for figure in figures:
        ours, plain, repacked = figure["speeds"]
        is_prefill = figure["phase"] == "prefill"
        assert plain["tokens_per_second"]["median"] == pytest.approx(100)
        assert repacked["tokens_per_second"]["median"] == pytest.approx(200 if is_prefill else 50)
        assert plain["our_ratio"]["median"] == pytest.approx(ours["tokens_per_second"]["median"] / 100)
        assert (plain["better_setting"], repacked["better_setting"]) == (not is_prefill, is_prefill)
        assert ours["share_of_ceiling"]["median"] > 0 and figure["seconds_by_operator"]
    shallow, deep = figures[1]["work_per_token"], figures[3]["work_per_token"]
    assert deep["weight_bytes"] == pytest.approx(weights, rel=0.05), "a dense model reads its whole file"
    assert deep["cache_bytes"] > shallow["cache_bytes"] > 0


def test_a_peer_that_skips_work_gets_no_figure(peer):
    result = run(
        "bench", SMALL, "--depth", "16", "--against", peer, env={**os.environ, "SKIPPED_TOKENS": "1"}
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith("cannot measure peer 1: it computed 15 tokens of a prompt of 16\n")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_server_outlives_the_command(peer, tmp_path, stop):
    command = [BINARY, "bench", SMALL, "--depth", "1", "--rounds", "1000", "--against", peer]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as bench:
        try:
            assert "warming up\n" in bench.stderr
            servers = descendants(bench.pid)
        finally:
            bench.send_signal(stop)
        assert bench.wait(60) != 0
    assert len(servers) == 4, "our daemon, its worker, and the peer's two settings"
    wait_until(lambda: not any(map(is_running, servers)), 20)
    assert stop == signal.SIGKILL or list(tmp_path.iterdir()) == [peer]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--against", "./no-such-server"], "no-such-server: No such file"),
        (["--against", "true"], "its --help lists no --model"),
        (["--profile", "--kernels", "off"], "leave one out"),
        (["--depth", "100000"], "a depth of 100000 is beyond this model's context"),
    ],
)
def test_bad_input_is_refused_in_one_line(arguments, complaint):
    result = run("bench", SMALL, *arguments)
    assert (result.returncode, result.stdout) == (78, "")
    assert complaint in result.stderr.splitlines()[-1]
