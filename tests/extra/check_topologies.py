"""Plans for hwloc's descriptions of real machines, which are not in this repository:

TOPOLOGIES=FOLDER pytest tests/extra/check_topologies.py
"""

import os
from pathlib import Path

import pytest

from daemon import BAD_INPUT, SMALL, assert_refused, reported, run
from hollow_model import write_hollow_model

FOLDER = Path(os.environ["TOPOLOGIES"])


def cpus(first, count, *, step=1, siblings=(0,)):
    return sorted(first + step * core + sibling for core in range(count) for sibling in siblings)


# For a small model, each replica's node, CPUs, prefill threads and decode threads.
SMALL_PLANS = {
    "xeon-2s-smt": [(node, cpus(8 * node, 8, siblings=(0, 16)), 8, 8) for node in range(2)],
    "xeon-2s-4n-subnuma": [(node, cpus(7 * node, 7), 7, 7) for node in range(4)],
    "knl-snc4-hbm": [(node, cpus(4 * node, 4, siblings=(0, 16, 32, 48)), 4, 4) for node in range(4)],
    "opteron-cpuset-restricted": [(1, [2, 3], 2, 2), (2, [5], 1, 1), (3, [6], 1, 1)],
    "opteron-4s-sparse-ids": [
        (node, cpus(6 * index, 6), 6, 6) for index, node in enumerate([0, 1, 2, 33, 34, 45, 72, 73])
    ],
    "xeon-4s-interleaved": [(node, cpus(node, 10, step=4), 10, 8) for node in range(4)],
    "xeon-6230-2s-one-node": [(0, cpus(0, 80), 40, 32)],
}


def plan(name, model):
    return reported("plan", model, "--topology", FOLDER / f"{name}.xml")


def test_every_file_has_a_case():
    assert {path.stem for path in FOLDER.glob("*.xml")} == SMALL_PLANS.keys()


@pytest.mark.parametrize("name", SMALL_PLANS)
def test_a_small_model_gets_a_replica_on_each_node_with_cores(name):
    replicas = plan(name, SMALL)["replicas"]
    found = [(*it["nodes"], it["cpus"], it["prefill_threads"], it["decode_threads"]) for it in replicas]
    assert found == SMALL_PLANS[name]


@pytest.mark.parametrize(
    ("name", "layers", "nodes"),
    [
        ("xeon-2s-smt", 80, [[0, 1]]),
        ("xeon-2s-4n-subnuma", 44, [[0, 1], [2, 3]]),
        ("xeon-2s-4n-subnuma", 80, [[0, 1, 2]]),
        ("xeon-4s-interleaved", 80, [[0], [1], [2], [3]]),
        ("opteron-4s-sparse-ids", 22, [[1], [33], [45], [73]]),
        ("opteron-cpuset-restricted", 60, [[1, 2, 3, 4]]),
        ("knl-snc4-hbm", 6, [[0, 1, 2, 3]]),
    ],
)
def test_a_large_model_takes_the_fewest_neighbours(tmp_path, name, layers, nodes):
    found = plan(name, write_hollow_model(tmp_path / "large.gguf", layers))
    assert [replica["nodes"] for replica in found["replicas"]] == nodes
    assert all(node["planned_bytes"] <= node["available_bytes"] for node in found["nodes"])


def test_a_model_beyond_the_machine_is_refused(tmp_path):
    model = write_hollow_model(tmp_path / "large.gguf", 80)
    result = run("plan", model, "--topology", FOLDER / "knl-snc4-hbm.xml")
    assert_refused(result, BAD_INPUT, "does not fit", "node 7 has 2113929216 bytes")


def test_sockets_that_the_firmware_hides_are_pointed_out():
    notes = " ".join(plan("xeon-6230-2s-one-node", SMALL)["notes"])
    assert "turn node interleaving off" in notes and "of unknown size" in notes


def test_a_file_saved_on_windows_gives_the_same_plan(tmp_path):
    original, copy = FOLDER / "xeon-2s-smt.xml", tmp_path / "machine.xml"
    copy.write_text("\ufeff" + original.read_text(), newline="\r\n")
    assert reported("plan", "--topology", copy) == reported("plan", "--topology", original)
