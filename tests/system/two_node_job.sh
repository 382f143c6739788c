#!/bin/bash
# Runs in the two-node virtual machine, where Python would take minutes to start its libraries.
# Each line that it prints starts with a label, by which test_two_nodes.py finds it.
set -eu
numaserve=$1 tiny=$2 small=$3 wider_than_a_node=$4 wider_than_the_host=$5
url=http://127.0.0.1:8080

status() { busybox wget -qO- $url/status 2>/dev/null || :; }
pids() { status | grep -o '"pid":[0-9]*' | cut -d: -f2; }
label() { sed "s/^/$1 /"; }
# Until the status has $2 matches of $1.
await() {
  until [ "$(status | grep -o "$1" | wc -l)" = "$2" ]; do
    kill -0 "$daemon"
    sleep 0.3
  done
}
serve() {
  "$numaserve" serve --context 512 "$@" &
  daemon=$!
}
stop() {
  kill "$daemon"
  wait "$daemon"
}
ask() {
  local body='{"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}'
  busybox wget -SqO "/tmp/answer$1" --post-data "$body" $url/v1/completions 2>"/tmp/headers$1"
  echo "$(grep -i x-numaserve-replica "/tmp/headers$1" | tr -dc 0-9) $(cat "/tmp/answer$1")"
}
report() {
  echo "$1 status $(status)"
  for pid in $(pids); do
    grep -h Cpus_allowed_list /proc/"$pid"/task/*/status | cut -f2 | label "$1 thread $pid"
    label "$1 map $pid" <"/proc/$pid/numa_maps"
  done
}
move_first_worker_to_node_1() {
  # migrate_pages(2), from the set of nodes {0} to {1}. Python would take seconds to start.
  perl -e 'my ($from, $to) = map { pack "Q", $_ } 1, 2; exit(syscall(256, 0 + shift, 64, $from, $to) < 0)' "$(pids | head -1)"
}

taskset -c 0 cat "$small" >/dev/null # the page cache's copy is now on node 0
serve "$small"
await '"idle"' 2
ask 0 | label "bound answer" &
first=$!
ask 1 | label "bound answer"
wait $first
ask 2 | label "helped answer"
report bound
stop

serve "$wider_than_a_node"
await '"idle"' 1
ask 0 | label "wide answer"
report wide
fincore --noheadings --raw --output PAGES "$wider_than_a_node" | label "wide cached"
stop

{ "$numaserve" serve "$wider_than_the_host" 2>&1 || echo "exit $?"; } | label refused

echo 'placement_check_seconds = 1' >/tmp/config.toml
serve "$tiny" --config /tmp/config.toml
await '"idle"' 2
move_first_worker_to_node_1
await 'of its memory is on node 0' 1
report moved
"$numaserve" status | label "moved table"
echo 1000 >"/proc/$(pids | tail -1)/oom_score_adj"
echo f >/proc/sysrq-trigger # has the kernel kill for memory
await '"last_failure":"' 1
await '"idle"' 2
report starved
stop

{ cat /tmp/config.toml && printf '[[model]]\nnodes = [0, 1]\nreplicas = 1\n'; } >/tmp/spanning.toml
serve "$tiny" --config /tmp/spanning.toml
await '"idle"' 1
report even
move_first_worker_to_node_1
await 'under half' 1
report lopsided
stop

echo 'placement = "strict"' >>/tmp/config.toml
serve "$tiny" --config /tmp/config.toml
await '"idle"' 2
move_first_worker_to_node_1
await '"last_failure":"' 1
await '"idle"' 2
report strict
stop

echo 0 >/sys/devices/system/cpu/cpu1/online
"$numaserve" plan --json | label offline
echo 1 >/sys/devices/system/cpu/cpu1/online

echo '+cpu +memory' >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/limited/inner
echo '290000 100000' >/sys/fs/cgroup/limited/cpu.max
echo $BASHPID >/sys/fs/cgroup/limited/inner/cgroup.procs
"$numaserve" plan --json | label quota
echo 400M >/sys/fs/cgroup/limited/memory.max
"$numaserve" plan "$small" --context 512 --json | label limit
