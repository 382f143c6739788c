"""Times what is done around the model: by the router, to read a long conversation, and to cancel.

latencies.py PATH/TO/numaserve router|scrape|cancel MODEL
latencies.py PATH/TO/numaserve read MODEL TEMPLATE.jinja
"""

import json
import random
import socket
import statistics
import sys
import time
from pathlib import Path

from served import Json, fetch, numaserve, spread, states

REQUESTS, CANCELS, DEPTH, LONG_BATCH = 5000, 15, 8000, 500
ROUNDS, STREAMED, TOOL_ROUNDS = 7, 300, 200


def connect(url: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))


def send(connection: socket.socket, body: Json, path: bytes = b"/v1/completions") -> None:
    text = json.dumps(body).encode()
    head = b"POST %s HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: %d"
    connection.sendall(head % (path, len(text)) + b"\r\n\r\n" + text)


def read_until(connection: socket.socket, mark: bytes) -> bytes:
    received = b""
    while mark not in received:
        more = connection.recv(1 << 16)
        assert more, received
        received += more
    return received


def cpu_microseconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1000


def router_cost(binary: str, model: str) -> None:
    """The daemon's own CPU time, for a request of one token and for each further token of a stream."""
    with numaserve(binary, model, "--replicas", "1", config="[[model]]\nthreads = 1") as url:
        worker = fetch(f"{url}/status")["replicas"][0]["pid"]
        daemon = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])

        def microseconds(tokens: int, requests: int) -> float:
            messages = [{"role": "user", "content": "The quick brown fox. " * 10}]
            body = {"messages": messages, "max_tokens": tokens, "stream": True, "logit_bias": {"300": 100}}
            before = cpu_microseconds(daemon)
            with connect(url) as connection:
                for _ in range(requests):
                    send(connection, body, b"/v1/chat/completions")
                    read_until(connection, b"\r\n0\r\n\r\n")
            return (cpu_microseconds(daemon) - before) / requests

        short = [microseconds(1, 100) for _ in range(ROUNDS)]
        long = [(microseconds(1 + STREAMED, 5) - one) / STREAMED for one in short]
    print(f"the router: {spread(short, 0)} µs for a request, {spread(long, 1)} µs for a token")


def tool_rounds_cost(binary: str, model: str, template: Path) -> None:
    def one_round(number: int) -> list[Json]:
        call = {"type": "tool_use", "id": f"call{number}", "name": "read", "input": {"path": f"{number}.txt"}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "A line of the file. " * 10}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]

    tool = {"name": "read", "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}}}
    rounds = [message for number in range(TOOL_ROUNDS) for message in one_round(number)]
    body = {"messages": [{"role": "user", "content": "Read them all."}, *rounds], "tools": [tool]}
    config, times = f"[[model]]\nchat_template_file = '{template.resolve()}'", []
    with numaserve(binary, model, "--replicas", "1", "--context", "131072", config=config) as url:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            fetch(f"{url}/v1/messages/count_tokens", body)
            times.append(time.perf_counter() - started)
    print(f"{template.stem}, reading {TOOL_ROUNDS} tool rounds: {spread(times)} s")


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
    match sys.argv[1:]:
        case [binary, "router", model]:
            router_cost(binary, model)
        case [binary, "scrape", model]:
            scrape_cost(binary, model)
        case [binary, "cancel", model]:
            cancel_cost(binary, model)
        case [binary, "read", model, template]:
            tool_rounds_cost(binary, model, Path(template))
        case _:
            raise SystemExit(__doc__)
