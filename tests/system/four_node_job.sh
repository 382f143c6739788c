#!/bin/bash
# The job of test_four_nodes.py.
set -eu
tiny=$2
# shellcheck source=tests/system/guest_helpers.sh
source "$(dirname "$0")/guest_helpers.sh"

for run in 'singles 4' 'pairs 2' 'quarters 1'; do
  read -r name replicas <<<"$run"
  printf '[[model]]\nnodes = [0, 1, 2, 3]\nreplicas = %s\n' "$replicas" >/tmp/config.toml
  serve "$tiny" --config /tmp/config.toml
  await '"idle"' "$replicas"
  ((replicas == 1)) || await_lenders $((replicas - 1))
  ask 0 | label "$name answer"
  report "$name"
  stop
done
