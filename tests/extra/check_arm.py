"""The aarch64 binary serves a real model under QEMU, and agrees with llama.cpp's code. scripts/test-arm runs this."""

import json
import os
from pathlib import Path

import pytest

import daemon
from chatting import user
from daemon import BAD_INPUT, SMALL, TINY_MODELS, Daemon, assert_refused, pulled, run

ARM_BINARY = Path(os.environ["ARM_BINARY"])


@pytest.fixture(scope="module")
def model():
    """Imported by the host's binary, which is far faster."""
    return pulled(f"{SMALL}:Q4_K_M")


@pytest.fixture
def on_arm(model, monkeypatch):
    monkeypatch.setattr(daemon, "BINARY", ARM_BINARY)
    return lambda cpu: monkeypatch.setenv("QEMU_CPU", cpu)


@pytest.mark.parametrize(("cpu", "kernels"), [("neoverse-n1", "neon"), ("max,sve=off", "neon-i8mm")])
def test_it_serves_a_real_model(on_arm, model, cpu, kernels):
    on_arm(cpu)
    with Daemon(model, "--replicas", "1", "--context", "256") as server:
        assert server.replicas()[0]["kernels"] == kernels
        answer = server.chat(user("What is the capital of France?"), max_tokens=8, temperature=0)
        assert "Paris" in answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("cpu", ["neoverse-n1", "max,sve=off"])
@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "low-bits", "grids"])
def test_tiny_models_agree_with_llama_cpps_code(on_arm, cpu, name):
    on_arm(cpu)
    assert_agrees(TINY_MODELS / f"{name}.gguf")


def test_a_real_model_agrees_with_llama_cpps_code(on_arm, model):
    on_arm("max,sve=off")
    assert_agrees(model)


def assert_agrees(path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    subject = {
        "model": str(path),
        "kernels": "Auto",
        "threads": {"prefill": cpus, "decode": cpus},
        "batch_tokens": 512,
    }
    report = json.loads(run("measure", json.dumps({"Inspect": subject})).stdout)
    found = report.get("Ok", report)["divergence"]
    print(path.name, found)
    assert 0 < max(found["prefill"], found["decode"]) < min(0.1, found["unrelated"] / 50)


def test_a_cpu_without_the_dot_product_is_told_so(on_arm, model):
    on_arm("cortex-a72")
    assert_refused(run("serve", model), BAD_INPUT, "dot product")
