"""Measures what an idle replica adds to one client's speed, and what that costs two clients.

lending.py PATH/TO/numaserve MODEL ROUNDS DEPTH...
"""

import contextlib
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from served import fetch, numaserve, spread

NEW_TOKENS = 64
SETTINGS = {
    "lend = false": "replicas = 2\nlend = false",
    "lending": "replicas = 2",
    "one replica with all cores": "replicas = 1",
}


def ask(url: str, depth: int, seed: int) -> dict[str, float]:
    prompt = random.Random(seed).choices(range(300, 2000), k=depth)
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": seed}
    timings = fetch(f"{url}/v1/completions", body)["timings"]
    return {"prefill": timings["prompt_per_second"], "decode": timings["predicted_per_second"]}


def two_clients(url: str, depth: int, seed: int) -> dict[str, float]:
    started = time.perf_counter()
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(lambda own: ask(url, depth, own), [seed + 10**6, seed + 2 * 10**6]))
    return {"requests": 2 / (time.perf_counter() - started)}


def main(binary: str, model: str, rounds: int, depths: list[int]) -> None:
    with contextlib.ExitStack() as servers:
        common = f"[[model]]\ncontext = {max(depths) + 256}\nprompt_cache_mib = 0\n"
        urls = {
            name: servers.enter_context(numaserve(binary, model, config=common + own))
            for name, own in SETTINGS.items()
        }
        for url in urls.values():
            two_clients(url, 64, 0)
        trials = [("one client", ask, depth) for depth in depths] + [("two clients", two_clients, depths[0])]
        for title, measure, depth in trials:
            rates: dict[str, list[dict[str, float]]] = {name: [] for name in urls}
            for number in range(rounds):
                for name in list(urls)[:: -1 if number % 2 else 1]:
                    rates[name].append(measure(urls[name], depth, 1 + number + depth))
            alone, *others = rates
            for phase in rates[alone][0]:
                bases = [one[phase] for one in rates[alone]]
                print(f"{title}, {depth} tokens, {phase}: {spread(bases)} a second with {alone}")
                for name in others:
                    ratios = [own[phase] / base for own, base in zip(rates[name], bases, strict=True)]
                    print(f"  {name}: {spread(ratios)} times that", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), [int(depth) for depth in sys.argv[4:]])
