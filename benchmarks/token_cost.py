"""Times what surrounds a token: sampling from 250,000, detokenizing, and streaming through the router.

    token_cost.py PATH/TO/numaserve

Each figure is a streamed token's whole time, on a model as small as can be, less that model's operators.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import served
from gguf import GGMLQuantizationType as Q

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/tools"))
from random_gguf import attention, block, finish, start, weights

VOCABULARY, WIDTH, TOKENS, ROUNDS = 250_000, 32, 400, 5
LOGIT_DEVIATION = 3
SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "the defaults": {},
    "top_k off": {"top_k": 0},
    "top_k and min_p off": {"top_k": 0, "min_p": 0},
    "every filter off": {"top_k": 0, "min_p": 0, "top_p": 1},
}


def write_model(path: Path) -> None:
    w, rng = start("llama", "a vocabulary and little else", 1, VOCABULARY), np.random.default_rng(0)
    attention(w, width=WIDTH, heads=1, kv_heads=1, head=WIDTH)
    w.add_feed_forward_length(WIDTH)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        w.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    matrices = block(0, [(f"{name}.weight", (WIDTH, WIDTH), Q.Q4_0) for name in names])
    for name, shape, kind in [("token_embd.weight", (WIDTH, VOCABULARY), Q.Q4_0), *matrices]:
        w.add_tensor(name, weights(rng, shape, kind, LOGIT_DEVIATION / WIDTH**0.5), raw_dtype=kind)
    finish(w, path)


def milliseconds_a_token(url: str, settings: dict[str, float]) -> float:
    body = {"prompt": "a", "max_tokens": TOKENS, "ignore_eos": True, "stream": True, **settings}
    started = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as answer:
        assert answer.read().endswith(b"[DONE]\n\n")
    return 1000 * (time.perf_counter() - started) / TOKENS


def milliseconds_in_operators(numaserve: str, model: Path) -> float:
    command = [numaserve, "bench", str(model), "--depth", "200", "--rounds", "1", "--profile", "--json"]
    _, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["figures"]
    return 1000 * float(sum(decode["seconds_by_operator"].values()))


def one_round(url: str, numaserve: str, model: Path) -> list[float]:
    own = milliseconds_in_operators(numaserve, model)
    return [milliseconds_a_token(url, settings) - own for settings in SETTINGS.values()]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        write_model(model)
        with served.numaserve(sys.argv[1], str(model), "--replicas", "1") as url:
            rounds = [one_round(url, sys.argv[1], model) for _ in range(ROUNDS)]
    for name, times in zip(SETTINGS, zip(*rounds, strict=True), strict=True):
        print(f"{name:20} {served.spread(times)} ms")


if __name__ == "__main__":
    main()
