"""Times what the router adds to a request, a scrape, and a cancel at 8,000 tokens of context.

latencies.py PATH/TO/numaserve TINY.gguf MODEL...
"""

import json
import os
import random
import socket
import statistics
import sys
import time
from pathlib import Path

from served import Json, fetch, numaserve, spread, states

REQUESTS, CANCELS, DEPTH, LONG_BATCH = 5000, 15, 8000, 500


def connect(url: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))


def send(connection: socket.socket, body: Json) -> None:
    text = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: %d"
    connection.sendall(head % len(text) + b"\r\n\r\n" + text)


def read_until(connection: socket.socket, mark: bytes) -> bytes:
    received = b""
    while mark not in received:
        more = connection.recv(1 << 16)
        assert more, received
        received += more
    return received


def milliseconds_beside_the_model(connection: socket.socket, body: Json) -> float:
    started = time.perf_counter()
    send(connection, body)
    received = read_until(connection, b"\r\n0\r\n\r\n")
    elapsed = 1000 * (time.perf_counter() - started)
    event = next(line for line in received.splitlines() if b'"timings"' in line)
    timings = json.loads(event.removeprefix(b"data:"))["timings"]
    return float(elapsed - timings["prompt_ms"] - timings["predicted_ms"])


def router_cost(binary: str, model: str) -> None:
    with numaserve(binary, model, "--replicas", "1", config="[[model]]\nthreads = 1") as url:
        pid = fetch(f"{url}/status")["replicas"][0]["pid"]
        spec = json.loads(Path(f"/proc/{pid}/cmdline").read_text().split("\0")[2])
        with connect(url) as routed, socket.socket(socket.AF_UNIX) as direct:
            direct.connect(spec["socket"])
            body = {"prompt": "The quick brown fox. " * 10, "max_tokens": 1, "stop": [], "stream": True}
            ways = [(routed, body), (direct, {**body, "cache_scope": ""})]
            pairs = [[milliseconds_beside_the_model(*way) for way in ways] for _ in range(REQUESTS)]
    rows = {"through the router": [a for a, _ in pairs], "at the worker": [b for _, b in pairs]}
    for name, times in {**rows, "added": [a - b for a, b in pairs]}.items():
        print(
            f"{name}: median {statistics.median(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.2f}"
        )


def scrape_cost(binary: str, model: str) -> None:
    def milliseconds(path: bytes) -> float:
        started = time.perf_counter()
        connection.sendall(b"GET %s HTTP/1.1\r\nhost: x\r\n\r\n" % path)
        received = read_until(connection, b"\r\n\r\n")
        head, _, body = received.partition(b"\r\n\r\n")
        missing = int(head.partition(b"content-length:")[2].split()[0]) - len(body)
        while missing > 0:
            missing -= len(connection.recv(missing))
        return 1000 * (time.perf_counter() - started)

    with numaserve(binary, model, "--replicas", "2") as url, connect(url) as connection:
        times = [milliseconds(b"/metrics") for _ in range(REQUESTS)]
    print(
        f"a scrape: median {statistics.median(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.2f}"
    )


def milliseconds_to_free(url: str, prompt: list[int], in_decode: bool, seconds: float) -> float:
    with connect(url) as connection:
        send(connection, {"prompt": prompt, "stream": True, "ignore_eos": True, "logit_bias": {"300": 100}})
        read_until(connection, b'"text"' if in_decode else b"200 OK")
        time.sleep(seconds)
        connection.setblocking(False)
        try:
            has_text = in_decode or b'"text"' in connection.recv(1 << 16)
        except BlockingIOError:
            has_text = False
        assert states(url) == {"busy"} and has_text == in_decode, "it was in another phase"
    started = time.perf_counter()
    while states(url) != {"idle"}:
        time.sleep(0.001)
    return 1000 * (time.perf_counter() - started)


def cancel_cost(binary: str, model: str) -> None:
    rng = random.Random(0)
    with numaserve(binary, model, "--replicas", "1", "--context", str(DEPTH + 1024)) as url:
        prefix = rng.choices(range(300, 2000), k=DEPTH)
        timings = fetch(f"{url}/v1/completions", {"prompt": prefix, "max_tokens": 1})["timings"]
        batch_seconds = timings["prompt_ms"] / 1000 * LONG_BATCH / DEPTH
        for name, tail, longest in [("decode", 1, 0.3), ("prefill", LONG_BATCH, 0.7 * batch_seconds)]:
            prompts = [prefix + rng.choices(range(300, 2000), k=tail) for _ in range(CANCELS)]
            times = [milliseconds_to_free(url, one, tail == 1, rng.uniform(0.1, longest)) for one in prompts]
            print(f"{Path(model).name}, a cancel in {name}: {spread(times, 0)} ms")


if __name__ == "__main__":
    allowed = os.sched_getaffinity(0)
    # On one CPU nothing waits for an idle one to wake, which in a virtual machine can take milliseconds.
    for cpus in [{min(allowed)}, allowed]:
        print(f"The client, the router and the worker on {len(cpus)} CPUs")
        os.sched_setaffinity(0, cpus)
        router_cost(sys.argv[1], sys.argv[2])
    scrape_cost(sys.argv[1], sys.argv[2])
    for name in sys.argv[3:]:
        cancel_cost(sys.argv[1], name)
