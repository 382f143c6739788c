#!/usr/bin/env python3
"""Time speculation against plain decoding, in turns, on copying and on prose, and compare the greedy tokens.

speculation.py target/release/numaserve MODEL 'speculation = "ngram"' ['draft_model = "..."' ...]
"""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import served

# Batches of different sizes round differently, by about this much in a log-probability.
TIE = 0.25
CODE = """def parse_orders(path):
    orders = []
    with open(path) as file:
        for number, line in enumerate(file, start=1):
            fields = line.strip().split(",")
            if len(fields) != 4:
                raise ValueError(f"line {number} has {len(fields)} fields")
            customer, product, quantity, price = fields
            orders.append({"customer": customer, "product": product, "total": int(quantity) * float(price)})
    return orders


def totals_by_customer(orders):
    totals = {}
    for order in orders:
        totals[order["customer"]] = totals.get(order["customer"], 0) + order["total"]
    return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))
"""
HOSTS = [
    {"host": name, "port": 8000 + 17 * len(name), "enabled": True}
    for name in ("ash", "birch", "fir", "juniper", "hawthorn", "poplar")
]
NOTE = (
    "The night shift replaced teh failed disk in rack twelve and rebuilt the array before morning. "
    "Backups were paused for two hours, and teh queue drained by six. Nobody lost any data, although "
    "three reports arrived late. Please order two spare drives, check the cables behind the second "
    "shelf, and tell the finance team that their export will run again at noon."
)
COPY = [
    f"Rename the variable `orders` to `rows` in this code, and give the whole code back:\n\n{CODE}",
    f"Set `enabled` to false for birch, and give the whole JSON back:\n\n{json.dumps(HOSTS, indent=2)}",
    f"Repeat this text, with 'teh' corrected to 'the':\n\n{NOTE}",
]
PROSE = [
    "Write a short story about a lighthouse keeper who finds a strange map.",
    "Explain to a child why the seasons change.",
    "Describe a busy market in a port town at dawn.",
]
TASKS = {"copying": COPY, "prose": PROSE}


def same_until_a_tie(plain: list[Any], drafted: list[Any]) -> int:
    """How many tokens agree. The first that does not must be one of two that the model can hardly tell apart."""
    for index, (one, other) in enumerate(zip(plain, drafted, strict=False)):
        if one["token"] != other["token"]:
            assert abs(one["logprob"] - other["logprob"]) < TIE, (one, other)
            return index
    assert len(plain) == len(drafted)
    return len(plain)


def ask(url: str, prompt: str, **fields: Any) -> tuple[float, served.Json]:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 200, **fields}
    time.sleep(0.2)
    started = time.perf_counter()
    # Another prompt comes between two of the same, and the cache is off, so each is computed whole.
    answer = served.fetch(f"{url}/v1/chat/completions", body)
    return time.perf_counter() - started, answer


@contextlib.contextmanager
def servers(binary: str, model: str, settings: list[str]) -> Iterator[list[str]]:
    """One without speculation, and then one for each of `settings`."""
    flags = [model, "--replicas", "1", "--context", "2048", "--prompt-cache-mib", "0"]
    with contextlib.ExitStack() as stack:
        configs = [f"[[model]]\n{lines}" for lines in ["", *settings]]
        yield [stack.enter_context(served.numaserve(binary, *flags, config=one)) for one in configs]


def race(binary: str, model: str, settings: list[str], prompts: list[str], rounds: int) -> list[str]:
    seconds = [[0.0] * rounds for _ in range(1 + len(settings))]
    counts = [{"completion_tokens": 0, "draft_n": 0, "draft_n_accepted": 0} for _ in seconds]
    for turn in range(rounds):
        # New processes, so that one that happens to be slow counts in one round alone.
        with servers(binary, model, settings) as urls:
            for number, prompt in enumerate(prompts):
                for place in range(len(urls)):
                    server = (place + turn + number) % len(urls)
                    took, answer = ask(urls[server], prompt)
                    seconds[server][turn] += took
                    for name in counts[server]:
                        counts[server][name] += {**answer["usage"], **answer["timings"]}.get(name, 0)

    def tokens(url: str) -> list[Any]:
        return [ask(url, prompt, logprobs=True)[1]["choices"][0]["logprobs"]["content"] for prompt in prompts]

    with servers(binary, model, settings) as urls:
        plain, *others = map(tokens, urls)
    lines = []
    for answers, own, count in zip(others, seconds[1:], counts[1:], strict=True):
        same = [same_until_a_tie(*pair) for pair in zip(plain, answers, strict=True)]
        ties = sum(agreed < len(answer) for agreed, answer in zip(same, plain, strict=True))
        ratios = served.spread([theirs / ours for theirs, ours in zip(seconds[0], own, strict=True)], 3)
        lines.append(
            f"speed {ratios}; {sum(same)} tokens agree, {ties} ties; {count} against {counts[0]['completion_tokens']}"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("settings", nargs="+", help="lines of a [[model]] table; '' shows the noise")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    for name in args.tasks:
        lines = race(args.binary, args.model, args.settings, TASKS[name], args.rounds)
        for settings, line in zip(args.settings, lines, strict=True):
            print(f"{name}, {settings}: {line}", flush=True)


if __name__ == "__main__":
    main()
