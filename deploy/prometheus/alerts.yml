groups:
  - name: numaserve
    rules:
      # Only of replicas that decoded for a twentieth of the time, or one odd request would decide it.
      - record: numaserve:decode_tokens_per_second:30m
        expr: rate(numaserve_replica_decode_tokens_total[30m]) / (rate(numaserve_replica_decode_seconds_total[30m]) > 0.05)

      # A replica that is helped decodes faster, by about a half for each lender, so its peers are held to less.
      - record: numaserve:lenders:30m
        expr: max by (model) (max_over_time(sum by (instance, model) (numaserve_replica_lending)[30m:1m])) or 0 * max by (model) (numaserve:decode_tokens_per_second:30m)

      - alert: NumaserveUnreachable
        expr: up{job="numaserve"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: >-
            Run `systemctl status numaserve` on the host. Exit status 78 is a bad config or model, which the
            last line of the log names; systemd does not restart it until you have mended that. If the daemon
            runs, check `listen` and the network.

      - alert: NumaserveCannotServe
        expr: sum by (instance, model) (numaserve_replica_state{state=~"unloaded|idle|busy|stopping"}) == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no replica of {{ $labels.model }}"
          description: >-
            Its requests get 503. Run `numaserve status` for each replica's last failure, and read the log for
            the worker's last lines. Replicas that are still loading wait for a slow disk.

      - alert: NumaserveReplicaRestarting
        expr: increase(numaserve_replica_restarts_total[30m]) > 2
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} on {{ $labels.instance }} keeps failing"
          description: >-
            Run `numaserve status`. After `out_of_memory`, find what else uses its node, or lower `context` or
            `prompt_cache_mib` and reload. After `stalled`, look for swapping or a throttled control group.
            After `exited`, the log has the worker's last lines.

      - alert: NumaserveReplicaMisplaced
        expr: numaserve_replica_misplaced == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} on {{ $labels.instance }} is not on its own node"
          description: >-
            It runs slower than it should. `numaserve status` says what has moved, and `numaserve doctor`
            finds the usual causes: NUMA balancing, numad, or a container without CAP_SYS_NICE. Mend that, and
            kill the worker to have it loaded again in place.

      - alert: NumaserveReplicaSwapping
        expr: numaserve_replica_swapped_bytes > 64 * 2^20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} on {{ $labels.instance }} has memory in swap"
          description: >-
            Every token that needs those pages waits for the disk. Free memory on its node, or set
            `MemorySwapMax=0` for the service, and kill the worker to have it loaded again.

      - alert: NumaserveReplicaSlow
        expr: numaserve:decode_tokens_per_second:30m < on (model) group_left 0.6 * max by (model) (numaserve:decode_tokens_per_second:30m) / (1 + numaserve:lenders:30m / 2)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} on {{ $labels.instance }} decodes far slower than its peers"
          description: >-
            Look for another process on its CPUs, a throttled clock, or a memory channel that has dropped out;
            `numaserve doctor` measures each node's bandwidth. Much longer prompts than its peers get, or
            older hardware, explain it too.

      - alert: NumaserveUsersWaiting
        expr: histogram_quantile(0.9, sum by (model, le) (rate(numaserve_queue_wait_seconds_bucket[10m]))) > 60
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests for {{ $labels.model }} wait over a minute for a replica"
          description: >-
            If the share of cached prompt tokens has fallen, find the client whose prompts change at their
            start: `known_tokens` in the log says where. If one key floods, lower its `weight` or make it
            `background`. Otherwise add a host.

      - alert: NumaserveRefusingRequests
        expr: sum by (model) (rate(numaserve_refused_requests_total[10m])) / sum by (model) (rate(numaserve_requests_total[10m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} are refused"
          description: >-
            The dashboard gives the reason. Those that begin with `queue` mean more work than the replicas can
            do, which a longer queue only delays: add a host. For `too_many_connections`, raise
            `max_connections` or find the client that leaks them.

      - alert: NumaserveRequestsFailing
        expr: sum by (instance, model) (increase(numaserve_requests_total{outcome="failed"}[10m])) > 3
        labels:
          severity: warning
        annotations:
          summary: "Requests for {{ $labels.model }} fail on {{ $labels.instance }}"
          description: >-
            Find `request failed` in the log, with its key and its code. `replica_failed` goes with a worker
            that died; if it follows one key, that client's request may be the cause. `invalid_tool_call` and
            `schema_dead_end` call for a simpler schema.

      - alert: NumaserveReloadFailed
        expr: increase(numaserve_reloads_total{outcome="failed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not reload its config"
          description: >-
            The old config holds, but the next start will read the new one, and may fail. The log says why
            after `the config is not reloaded`. Mend the file and reload again.
