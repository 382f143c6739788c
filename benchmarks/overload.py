"""Throughput from 1 to 32 clients on two cores: two replicas, against stock llama-server set up in two ways.

    overload.py PATH/TO/numaserve PATH/TO/llama-server MODEL.gguf [ROUNDS]

Each client sends its next request when it has the last one's answer. No two prompts share a prefix.
"""

import contextlib
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from served import fetch, free_port, haproxy, numaserve, running, spread

CLIENTS, FEWEST_REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS, CONTEXT = [1, 2, 4, 8, 16, 32], 12, 64, 16, 1024


@dataclass
class Run:
    requests_a_minute: float
    p95_seconds: float
    busy_seconds: float
    seconds: float


@contextlib.contextmanager
def stock(binary: str, model: str, cpus: Sequence[int], slots: int) -> Iterator[str]:
    port, threads = free_port(), str(len(cpus))
    command = ["taskset", "-c", ",".join(map(str, cpus)), binary, "-m", model, "--port", str(port)]
    command += ["-t", threads, "-tb", threads, "-np", str(slots), "-c", str(slots * CONTEXT)]
    command += ["--load-mode", "none", "-fa", "on"]
    with running(command, lambda: fetch(f"http://127.0.0.1:{port}/health")):
        yield f"http://127.0.0.1:{port}"


def load(url: str, clients: int, seed: int) -> Run:
    """Any refusal is an error."""

    def ask(number: int) -> tuple[float, float, float]:
        prompt = random.Random(f"{seed} {clients} {number}").choices(range(300, 20_000), k=PROMPT_TOKENS)
        # Greedy, and pushed to one plain token: llama-server fails a request that ends within a character.
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "logit_bias": {"300": 100}}
        started = time.perf_counter()
        answer = fetch(f"{url}/v1/completions", {**body, "ignore_eos": True})
        assert answer["usage"]["completion_tokens"] == ANSWER_TOKENS
        return (
            started,
            time.perf_counter(),
            sum(answer["timings"][f"{p}_ms"] for p in ("prompt", "predicted")),
        )

    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, range(max(FEWEST_REQUESTS, clients + 4) if clients > 1 else 4)))
    starts, ends, _ = zip(*answers, strict=True)
    seconds = max(ends) - min(starts)
    # When the last but one has ended, a replica has nothing left to take.
    unavoidably_idle = max(ends) - sorted(ends)[-2] if clients > 1 else 0
    latencies = [end - start for start, end, _ in answers]
    p95 = statistics.quantiles(latencies, n=20, method="inclusive")[-1]
    busy = sum(milliseconds for *_, milliseconds in answers) / 1000
    return Run(60 * len(answers) / seconds, p95, busy, 2 * seconds - unavoidably_idle)


def main() -> None:
    binary, peer, model, *rest = sys.argv[1:]
    with contextlib.ExitStack() as stack:
        config = "[[model]]\nthreads = 1"
        ours = stack.enter_context(numaserve(binary, model, "--replicas", "2", config=config))
        cpus = [replica["cpus"][0] for replica in fetch(f"{ours}/status")["replicas"]]
        pair = [stack.enter_context(stock(peer, model, [cpu], 1)) for cpu in cpus]
        urls = {
            "numaserve": ours,
            "one stock, 4 slots": stack.enter_context(stock(peer, model, cpus, 4)),
            "two stock, HAProxy": stack.enter_context(haproxy(pair, 3600)),
        }
        runs: dict[tuple[int, str], list[Run]] = {}
        for seed, clients, name in itertools.product(range(int(rest[0]) if rest else 3), CLIENTS, urls):
            runs.setdefault((clients, name), []).append(load(urls[name], clients, seed))
            print(f"round {seed + 1}, {clients} clients, {name}: {runs[clients, name][-1]}", file=sys.stderr)
    for (clients, name), rounds in runs.items():
        pairs = zip(runs[clients, "numaserve"], rounds, strict=True)
        busy = 100 * sum(run.busy_seconds for run in rounds) / sum(run.seconds for run in rounds)
        lead = spread([own.requests_a_minute / run.requests_a_minute for own, run in pairs])
        print(
            f"{clients:2} clients, {name:18}: {spread([run.requests_a_minute for run in rounds], 1)} a minute,",
            f"p95 {statistics.median(run.p95_seconds for run in rounds):.1f} s,",
            f"busy {busy:.1f}%" if name == "numaserve" else f"our lead {lead}",
        )


if __name__ == "__main__":
    main()
