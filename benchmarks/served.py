"""Starts the servers that the benchmarks measure, and talks to them."""

import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def fetch(url: str, body: Json | None = None, key: str = "none") -> Json:
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as answer:
        return dict(json.load(answer))


def states(url: str) -> set[str]:
    return {replica["state"] for replica in fetch(f"{url}/status")["replicas"]}


@contextlib.contextmanager
def running(command: Sequence[str], is_ready: Callable[[], object]) -> Iterator[None]:
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                time.sleep(0.1)
                with contextlib.suppress(OSError):
                    if is_ready():
                        break
            else:
                log.seek(0)
                raise SystemExit(f"{command[0]} ended: {log.read().decode()[-2000:]}")
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def numaserve(binary: str, *arguments: str, config: str = "") -> Iterator[str]:
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "numaserve.toml").write_text(config)
        command = [binary, "serve", *arguments, "--listen", address, "--config", str(file)]
        with running(command, lambda: states(f"http://{address}") - {"unloaded"} == {"idle"}):
            yield f"http://{address}"


@contextlib.contextmanager
def haproxy(urls: Sequence[str], idle_seconds: int) -> Iterator[str]:
    """Takes the servers in turn."""
    address = f"127.0.0.1:{free_port()}"
    lines = ["defaults", "mode http", "timeout connect 5s"]
    lines += [f"timeout {side} {idle_seconds}s" for side in ("client", "server")]
    lines += ["listen front", f"bind {address}", "balance roundrobin"]
    lines += [f"server s{number} {url.removeprefix('http://')}" for number, url in enumerate(urls)]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*lines, sep="\n", file=file, flush=True)
        with running(["/usr/sbin/haproxy", "-f", file.name], lambda: fetch(f"http://{address}/health")):
            yield f"http://{address}"


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
