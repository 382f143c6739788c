"""What the plan says a worker takes, against what it does take."""

from pathlib import Path

import pytest

from daemon import GRANITE, SMALL, STAND_INS, Daemon, peak_bytes, reported

MIB = 1 << 20


@pytest.mark.parametrize(
    "model",
    [
        SMALL,
        GRANITE,
        *(STAND_INS / f"{name}.gguf" for name in ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-20b"]),
    ],
    ids=lambda model: Path(model).name,
)
def test_predicted_memory_is_just_above_the_peak_at_full_context(model):
    context = 4096 if model == SMALL else 2048
    arguments = [model, "--replicas", "1", "--context", str(context), "--prompt-cache-mib", "16"]
    memory = reported("plan", *arguments)["replicas"][0]["memory"]
    predicted = memory["total_bytes"]
    with Daemon(*arguments) as server:
        prompt = [300 + index % 1000 for index in range(context - 20)]
        assert (
            server.complete(prompt, ignore_eos=True, temperature=1).json()["usage"]["total_tokens"] == context
        )
        peak = peak_bytes(server.replicas()[0]["pid"])
    print(f"predicted {predicted / MIB:.0f} MiB, peak {peak / MIB:.0f} MiB")
    # llama.cpp's compute buffer has room for results that our fused operators never store.
    assert peak <= predicted <= peak + max(peak // 10, 96 * MIB, memory["compute_bytes"] // 2)
