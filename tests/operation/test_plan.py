"""`numaserve plan` and `numaserve doctor`, which start no replica."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from daemon import (
    BAD_INPUT,
    SMALL,
    TINY,
    assert_refused,
    pulled,
    reported,
    run,
)
from hollow_model import write_hollow_model

XEON = {**os.environ, "HWLOC_SYNTHETIC": "pack:2 [numa(memory=192GiB)] core:20 pu:2(indexes=2*40:1*2)"}
MIB = 1 << 20


def test_a_plan_is_drawn_for_a_person():
    drawing = run("plan", SMALL, env=XEON).stdout
    assert re.search(r"socket 1 +node 1 +20 cores +CPUs 20-39,60-79 +\[#\.{23}\]", drawing), drawing
    assert re.search(
        rf"^0 +{SMALL} +0 +bind +0-19,40-59 +20 threads +16 threads +8192", drawing, re.MULTILINE
    )
    assert all(
        reason in drawing for reason in ["fits one node", "bound by memory", "trained for", "simulated"]
    )


def test_a_key_that_names_no_model_is_found_before_a_start(tmp_path):
    config = tmp_path / "numaserve.toml"
    config.write_text(f"[[model]]\nsource = '{TINY}'\n[[key]]\nname = 'a'\nsecret = 'b'\nmodels = ['lama']")
    assert_refused(run("plan", "--config", config), BAD_INPUT, "`lama` among its `models`")


def test_a_topology_that_is_not_one_is_refused(tmp_path):
    path = tmp_path / "machine.xml"
    assert_refused(run("plan", "--topology", path), BAD_INPUT, str(path), "No such file")
    for text in ["", "Machine (64GB total)", "<topology version='2.0'>"]:
        path.write_text(text)
        assert_refused(run("plan", "--topology", path), BAD_INPUT, str(path), "lstopo")


@pytest.fixture
def hub(tmp_path):
    """Holds one GGUF of 40 GB, and counts the bytes that it sends."""
    model, commit = write_hollow_model(tmp_path / "big.gguf", layers=80), "0" * 40
    listing = [{"type": "file", "path": "big-Q4_0.gguf", "size": model.stat().st_size, "oid": "1" * 40}]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            if "/resolve/" not in self.path:
                return self.wfile.write(
                    json.dumps(listing if "/tree/" in self.path else {"sha": commit}).encode()
                )
            with model.open("rb") as file:
                try:
                    while server.sent < 256 * MIB:
                        server.sent += self.wfile.write(file.read(MIB))
                except ConnectionError:
                    pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent, server.size = 0, model.stat().st_size
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_on_the_hub_is_planned_from_its_header(hub):
    replicas = reported("plan", "org/big", env={**XEON, **hub.variables})["replicas"]
    assert [replica["nodes"] for replica in replicas] == [[0], [1]]
    assert replicas[0]["memory"]["weights_bytes"] == pytest.approx(hub.size, rel=0.01) and hub.size > 38e9
    assert hub.sent < 32 * MIB


def test_a_model_that_cannot_fit_is_not_downloaded(hub):
    arguments = ["org/big", "--listen", "127.0.0.1:0", "--context", str(1 << 22)]
    result = run("serve", *arguments, env={**os.environ, **hub.variables})
    assert_refused(result, BAD_INPUT, "`org/big` does not fit", "bytes")
    assert hub.sent < 32 * MIB


def test_the_doctor_checks_everything_and_gives_a_fix_for_each_warning():
    report = reported("doctor", SMALL)
    assert {finding["check"] for finding in report["findings"]} == {
        *("instruction_set", "sockets", "binding", "cpu_quota", "huge_pages", "numa_balancing"),
        *("governor", "swap", "memlock", "fit", "formats", "bandwidth"),
    }
    assert all(bool(finding["fix"]) == (finding["level"] == "warning") for finding in report["findings"])
    node = report["nodes"][0]
    bytes_a_token = node["read_bytes_per_second"] / node["decode_ceiling_tokens_per_second"][SMALL]
    assert bytes_a_token == pytest.approx(pulled(SMALL).stat().st_size, rel=0.05), (
        "a dense model reads it all"
    )
    assert re.search(r"bandwidth +node \d+ reads [\d.]+ GB/s", run("doctor").stdout)
