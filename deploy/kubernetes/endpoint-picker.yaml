# For the Gateway API Inference Extension: add this to the plugins of its endpoint picker's config.
type: core-metrics-extractor
parameters:
  engineConfigs:
    # As in the pods' label llm-d.ai/engine-type.
    - name: numaserve
      queuedRequestsSpec: numaserve_requests_waiting
      runningRequestsSpec: numaserve_requests_running
      kvUsageSpec: numaserve_kv_cache_usage_ratio
