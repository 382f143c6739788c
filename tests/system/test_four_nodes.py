"""Lending and split models under a real kernel with four NUMA nodes."""

import json

import pytest
from guest import answer_outside, run_in_guest

from daemon import BINARY, TINY


@pytest.fixture(scope="module")
def guest():
    # Ample room for a mailbox of three siblings: a node's free memory differs by 60 MiB from boot to boot.
    options = ["--nodes", "4", "--cpus-per-node", "1", "--node-memory", "1G"]
    return run_in_guest("four_node_job.sh", BINARY, TINY, options=options)


@pytest.fixture(scope="module")
def wanted_answer():
    return answer_outside(TINY)


def answer(guest, label):
    return json.loads(guest.text(f"{label} answer").split(" ", 1)[1])["choices"][0]["text"]


def test_three_replicas_help_the_fourth_and_no_page_leaves_its_node(guest, wanted_answer):
    assert [replica["nodes"] for replica in guest.replicas("singles status")] == [[0], [1], [2], [3]]
    guest.check_lending("singles")
    assert answer(guest, "singles") == wanted_answer


def test_two_split_replicas_help_each_other(guest, wanted_answer):
    replicas = guest.replicas("pairs status")
    assert [replica["nodes"] for replica in replicas] == [[0, 1], [2, 3]]
    guest.check_lending("pairs")
    for replica in replicas:
        guest.check_shares("pairs", replica, 0.4 * TINY.stat().st_size)
    assert answer(guest, "pairs") == wanted_answer


def test_a_model_is_split_over_all_four(guest, wanted_answer):
    [replica] = guest.replicas("quarters status")
    assert (replica["nodes"], replica["placement_problems"]) == ([0, 1, 2, 3], [])
    guest.check_shares("quarters", replica, 0.1 * TINY.stat().st_size)
    assert answer(guest, "quarters") == wanted_answer
