# Each test has a healthy subject and a sick one. The alert must fire for the sick one alone.
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: up{job="numaserve", instance="good"}
        values: 1x59 0 1
      - series: up{job="numaserve", instance="bad"}
        values: 0x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveUnreachable", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_replica_state{instance="good", model="a", state="idle"}
        values: 1x61
      - series: numaserve_replica_state{instance="bad", model="b", state="idle"}
        values: 0x61
      - series: numaserve_replica_state{instance="resting", model="c", state="idle"}
        values: 0x61
      - series: numaserve_replica_state{instance="resting", model="c", state="unloaded"}
        values: 1x61
      - series: numaserve_replica_state{instance="good", model="a", state="down"}
        values: 0x61
      - series: numaserve_replica_state{instance="bad", model="b", state="down"}
        values: 1x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveCannotServe", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_replica_restarts_total{instance="good", model="a"}
        values: 0x50 1x10
      - series: numaserve_replica_restarts_total{instance="bad", model="b"}
        values: 0+1x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveReplicaRestarting", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_replica_misplaced{instance="good", model="a"}
        values: 0x61
      - series: numaserve_replica_misplaced{instance="bad", model="b"}
        values: 1x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveReplicaMisplaced", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_replica_swapped_bytes{instance="good", model="a"}
        values: 4096x61
      - series: numaserve_replica_swapped_bytes{instance="bad", model="b"}
        values: 1000000000x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveReplicaSwapping", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_replica_decode_tokens_total{instance="good", model="b"}
        values: 0+900x61
      - series: numaserve_replica_decode_seconds_total{instance="good", model="b"}
        values: 0+30x61
      - series: numaserve_replica_decode_tokens_total{instance="bad", model="b"}
        values: 0+300x61
      - series: numaserve_replica_decode_seconds_total{instance="bad", model="b"}
        values: 0+30x61
      - series: numaserve_replica_decode_tokens_total{instance="idle", model="b"}
        values: 0+1x61
      - series: numaserve_replica_decode_seconds_total{instance="idle", model="b"}
        values: 0+1x61
      - series: numaserve_replica_decode_tokens_total{instance="helped", model="c"}
        values: 0+900x61
      - series: numaserve_replica_decode_seconds_total{instance="helped", model="c"}
        values: 0+30x61
      - series: numaserve_replica_lending{instance="helped", model="c"}
        values: 1x61
      - series: numaserve_replica_decode_tokens_total{instance="loaded", model="c"}
        values: 0+500x61
      - series: numaserve_replica_decode_seconds_total{instance="loaded", model="c"}
        values: 0+30x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveReplicaSlow", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_queue_wait_seconds_bucket{instance="good", model="a", le="40"}
        values: 0+10x61
      - series: numaserve_queue_wait_seconds_bucket{instance="bad", model="b", le="40"}
        values: 0+5x61
      - series: numaserve_queue_wait_seconds_bucket{instance="good", model="a", le="160"}
        values: 0+10x61
      - series: numaserve_queue_wait_seconds_bucket{instance="bad", model="b", le="160"}
        values: 0+10x61
      - series: numaserve_queue_wait_seconds_bucket{instance="good", model="a", le="+Inf"}
        values: 0+10x61
      - series: numaserve_queue_wait_seconds_bucket{instance="bad", model="b", le="+Inf"}
        values: 0+10x61
    promql_expr_test:
      - expr: sum by (model) (ALERTS{alertname="NumaserveUsersWaiting", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{model="b"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_refused_requests_total{instance="good", model="a"}
        values: 0+1x61
      - series: numaserve_refused_requests_total{instance="bad", model="b"}
        values: 0+10x61
      - series: numaserve_requests_total{instance="good", model="a"}
        values: 0+100x61
      - series: numaserve_requests_total{instance="bad", model="b"}
        values: 0+100x61
    promql_expr_test:
      - expr: sum by (model) (ALERTS{alertname="NumaserveRefusingRequests", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{model="b"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_requests_total{instance="good", model="a", outcome="failed"}
        values: 0x55 1x5
      - series: numaserve_requests_total{instance="bad", model="b", outcome="failed"}
        values: 0+1x61
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveRequestsFailing", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - series: numaserve_reloads_total{instance="good", model="a", outcome="failed"}
        values: 1x61
      - series: numaserve_reloads_total{instance="bad", model="b", outcome="failed"}
        values: 0x55 1x5
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="NumaserveReloadFailed", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
