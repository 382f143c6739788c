"""Placement under a real kernel with two NUMA nodes, read from /proc and not from the daemon's word."""

import json
import re
import subprocess

from daemon import BINARY, ROOT, SMALL, pulled

# Runs in the guest, where Python would take minutes to start its libraries.
JOB = r"""
set -eu
get() { busybox wget -qO- "$@"; }
taskset -c 0 cat "$2" >/dev/null  # the page cache's copy is now on node 0
"$1" serve "$2" --context 512 &
until [ "$(get http://127.0.0.1:8080/status 2>/dev/null | grep -o '"idle"' | wc -l)" = 2 ]; do
  kill -0 $!
  sleep 1
done
for n in 0 1; do
  busybox wget -SqO /tmp/answer$n --post-data '{"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}' \
    http://127.0.0.1:8080/v1/completions 2>/tmp/headers$n &
  asked="${asked-} $!"
done
wait $asked
for n in 0 1; do echo "answer $(grep -i x-numaserve-replica /tmp/headers$n | tr -dc 0-9) $(cat /tmp/answer$n)"; done
echo "status $(get http://127.0.0.1:8080/status)"
for pid in $(get http://127.0.0.1:8080/status | grep -o '"pid":[0-9]*' | cut -d: -f2); do
  grep -h Cpus_allowed_list /proc/$pid/task/*/status | sed "s/.*\t/thread $pid /"
  sed "s/^/map $pid /" /proc/$pid/numa_maps
done
"""


def test_each_node_has_a_replica_with_its_own_threads_and_weights():
    model = pulled(SMALL)
    command = [
        ROOT / "tests/tools/two-node-vm",
        "--timeout",
        "900",
        "--",
        "bash",
        "-c",
        JOB,
        "job",
        BINARY,
        model,
    ]
    guest = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert guest.returncode == 0, guest.stderr

    def lines(prefix):
        return re.findall(rf"^{prefix} (.*)$", guest.stdout, re.MULTILINE)

    replicas = json.loads(lines("status")[0])["replicas"]
    assert [(replica["nodes"], replica["cpus"]) for replica in replicas] == [([0], [0, 1]), ([1], [2, 3])]
    for node, replica in enumerate(replicas):
        pid, (first, second) = replica["pid"], replica["cpus"]
        assert set(lines(f"thread {pid}")) == {str(first), str(second), f"{first}-{second}"}
        maps = lines(f"map {pid}")
        assert {line.split()[1] for line in maps} == {f"bind:{node}"}
        assert not any(model.name in line for line in maps)
        anonymous = " ".join(line for line in maps if "file=" not in line)
        local, remote = (sum(map(int, re.findall(rf" N{n}=(\d+)", anonymous))) for n in (node, 1 - node))
        print(f"node {node}: {local} local and {remote} remote pages")
        assert local * 4096 > model.stat().st_size and local / (local + remote) >= 0.99
        assert replica["local_memory_ratio"] >= 0.99 and replica["kernels"] in ("avx2", "avx512-vnni")
        assert "Paris" in json.loads(lines(f"answer {node}")[0])["choices"][0]["text"]
