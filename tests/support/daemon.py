"""Runs the real binary, and reads its state from outside."""

import json
import os
import re
import resource
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "target/release/numaserve"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STAND_INS = ROOT / "target/stand-ins"
TINY_MODELS = ROOT / "target/tiny-models"
TINY = TINY_MODELS / "llama.gguf"
BAD_INPUT = 78


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def run(*arguments, **options):
    return subprocess.run(
        [BINARY, *arguments], capture_output=True, text=True, timeout=900, check=False, **options
    )


def reported(*arguments, **options):
    result = run(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, status, *causes):
    lines = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert (result.returncode, len(lines)) == (status, 1), result.stderr
    assert lines[0].startswith("numaserve: ") and all(cause in lines[0] for cause in causes), lines[0]


def pulled(model):
    result = run("pull", model)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def cpu_ticks(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return int(fields[11]) + int(fields[12])


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def cap_memory(pid, more_mib):
    """Call it just after a request: the thread that reads prompts ends when idle, and its stack counts."""
    held = int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    resource.prlimit(pid, resource.RLIMIT_DATA, (held + (more_mib << 20),) * 2)


@contextmanager
def steady_load(ask, clients):
    """Gives a list that grows by the result of each request. An exception in one fails the block."""
    results, done = [], threading.Event()

    def keep_asking(client):
        while not done.wait(0.01):
            results.append(ask(client))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(keep_asking, client) for client in range(clients)]
        try:
            yield results
        finally:
            done.set()
            for one in running:
                one.result()


def wait_for_more(results, count=10):
    before = len(results)
    wait_until(lambda: len(results) >= before + count)


class Daemon:
    def __init__(
        self, *arguments, config=None, wait=True, environment=None, verify=True, under=(), **options
    ):
        self.folder, self.wait, self.verify = tempfile.TemporaryDirectory(), wait, verify
        if config:
            self.config = Path(self.folder.name) / "numaserve.toml"
            self.config.write_text(config)
            arguments = [*arguments, "--config", self.config]
        self.log_path = Path(self.folder.name) / "log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [
                    *under,
                    BINARY,
                    "serve",
                    *([] if "--listen" in arguments else ["--listen", "127.0.0.1:0"]),
                    *arguments,
                ],
                stderr=log,
                env={**os.environ, "TMPDIR": self.folder.name, **(environment or {})},
                **options,
            )

    def __enter__(self):
        try:
            self.url = wait_until(
                lambda: self.alive() and re.search(r"(https?://[^\s\"]+)/v1", self.log()), 900
            )[1]
            self.address = self.url.partition("://")[2]
            self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False, verify=self.verify)
            self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
            if self.wait:
                self.wait_until_idle()
        except BaseException:
            self.__exit__()
            raise
        self.model = self.replicas()[0]["model"]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log())
        self.folder.cleanup()

    def alive(self):
        assert self.process.poll() is None, self.log()
        return True

    def log(self):
        return self.log_path.read_text()

    def status(self):
        return self.http.get("/status").json()

    def replicas(self):
        return self.status()["replicas"]

    def states(self):
        return [replica["state"] for replica in self.replicas()]

    def wait_until_idle(self):
        wait_until(
            lambda: (
                self.alive()
                and set(self.states()) - {"unloaded"} == {"idle"}
                and not self.status()["waiting"]
            ),
            600,
        )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == f"numaserve_{name}"]
        values = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        assert values, f"no {name} has {labels}"
        return sum(values)

    def complete(self, prompt="Once upon a time", key="none", **fields):
        body, headers = {"prompt": prompt, "temperature": 0, **fields}, {"authorization": f"Bearer {key}"}
        return self.http.post("/v1/completions", json=body, headers=headers)

    def chat(self, messages, key="none", **fields):
        body, headers = {"messages": messages, "temperature": 0, **fields}, {"authorization": f"Bearer {key}"}
        response = self.http.post("/v1/chat/completions", json=body, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def unread_request(self, key="none", **fields):
        """An endless completion, whose client hangs up at the end of the block."""
        body = json.dumps({"prompt": "1 2 3", "ignore_eos": True, **fields})
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n"
        with socket.create_connection(self.address.split(":")) as connection:
            connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            yield connection

    def endless_stream(self, **fields):
        """A streamed answer that runs to the end of the context unless `max_tokens` is given."""
        extra = {"ignore_eos": True}
        return self.client.completions.create(
            model=self.model, prompt="1 2 3", stream=True, extra_body=extra, **fields
        )

    @staticmethod
    def worker_is_saving(pid):
        spec = json.loads(Path(f"/proc/{pid}/cmdline").read_text().split("\0")[2])
        with httpx.Client(transport=httpx.HTTPTransport(uds=spec["socket"])) as worker:
            return worker.post("http://worker/progress").json() == "Saving"

    def reload(self, config):
        self.config.write_text(config)
        return run("reload", "--listen", self.address)

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
