#!/usr/bin/env python3
"""Measure what it costs that models take turns.

    turns.py NUMASERVE MODEL.gguf [--peer LLAMA_SERVER [ARGUMENT ...]]

It serves five copies of the model, and one alone with `lend = false`. All six must fit in memory.
"""

import argparse
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from served import Json, fetch, free_port, numaserve, spread, states

PAUSE = 0.4
COPIES = 5


def table(source: str, name: str, *settings: str) -> str:
    usual = ["context = 4096", "prompt_cache_mib = 0", "speculation = 'off'", "lend = false"]
    return "\n".join(["[[model]]", f"source = '{source}'", f"name = '{name}'", *usual, *settings, ""])


def ask(url: str, model: str, prompt: list[int], tokens: int) -> tuple[Json, float]:
    """Gives the answer, and the seconds that it took."""
    start = time.perf_counter()
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    return fetch(f"{url}/v1/completions", body), time.perf_counter() - start


def measure_switches(url: str, rounds: int) -> None:
    """Each request follows the last at once, so that the last model's threads are still spinning."""
    added = []
    for turn in range(10 * rounds):
        switched, stayed = (ask(url, str(turn % COPIES), [300 + turn + step], 1)[1] for step in (0, 1))
        added.append(1e3 * (switched - stayed))
    print("ms that a switch adds:", spread(added, 1))


def measure_speed(shared: str, alone: str, rounds: int) -> None:
    prefill, decode = [], []
    for turn in range(rounds):
        timings = {}
        for url in (shared, alone)[:: 1 if turn % 2 else -1]:
            time.sleep(PAUSE)
            model = str(turn % COPIES) if url == shared else "0"
            timings[url] = ask(url, model, list(range(300 + turn, 556 + turn)), 32)[0]["timings"]
        prefill.append(timings[alone]["prompt_ms"] / timings[shared]["prompt_ms"])
        decode.append(timings[alone]["predicted_ms"] / timings[shared]["predicted_ms"])
    print("speed against alone: prefill", spread(prefill), "decode", spread(decode))


def until(holds: Callable[[], object]) -> None:
    while True:
        with suppress(OSError):
            if holds():
                return
        time.sleep(0.01)


def peer_load_seconds(command: list[str], model: str) -> float:
    """From its start to its first token."""
    port, start = free_port(), time.perf_counter()
    arguments = [*command, "--model", model, "--ctx-size", "4096", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
        try:
            until(lambda: peer.poll() is not None or fetch(f"http://127.0.0.1:{port}/health"))
            ask(f"http://127.0.0.1:{port}", "", [300], 1)
            return time.perf_counter() - start
        finally:
            peer.kill()


def measure_loads(binary: str, model: str, peer: list[str], rounds: int) -> None:
    """From a request for a model that is not loaded to its first token, with the file in the page cache."""
    ours, theirs = [], []
    with numaserve(binary, config=table(model, "0", "idle_seconds = 1", "replicas = 1")) as url:
        for _ in range(rounds):
            until(lambda: states(url) == {"unloaded"})
            time.sleep(PAUSE)
            theirs.append(peer_load_seconds(peer, model))
            time.sleep(PAUSE)
            ours.append(ask(url, "0", [300], 1)[1])
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    print("seconds to load:", spread(ours), "the peer's:", spread(theirs), "ratio:", spread(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--loads-only", action="store_true")
    parser.add_argument("--peer", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.loads_only:
        five = "".join(table(options.model, str(copy)) for copy in range(COPIES))
        with (
            numaserve(options.binary, config=five) as shared,
            numaserve(options.binary, config=table(options.model, "0")) as alone,
        ):
            if states(shared) != {"idle"}:
                raise SystemExit("the copies do not all fit in memory; choose a smaller model")
            measure_switches(shared, options.rounds)
            measure_speed(shared, alone, options.rounds)
    if options.peer:
        measure_loads(options.binary, options.model, options.peer, options.rounds)


if __name__ == "__main__":
    main()
