# Prometheus alert rules. Each compares one measure with a threshold; docs/deploy.md says what to do about them.
groups:
  - name: bulkhead
    rules:
      - alert: BulkheadDown
        expr: min by (job, instance) (up{job=~".*bulkhead.*"}) < 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer scrapes"}
      - alert: BulkheadNoWorkers
        expr: max by (instance, model) (bulkhead_ready) < 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No replica of {{ $labels.model }} is serving"}
      - alert: BulkheadRestarting
        expr: sum by (instance, model, cause) (increase(bulkhead_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations: {summary: "Workers of {{ $labels.model }} keep being replaced: {{ $labels.cause }}"}
      - alert: BulkheadRequestQuarantined
        expr: increase(bulkhead_quarantined_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A request to {{ $labels.model }} was failed for ending workers"}
      - alert: BulkheadErrors
        expr: rate(bulkhead_sequences_total{outcome="error"}[5m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Sequences of {{ $labels.model }} are failing"}
      - alert: BulkheadQueueing
        expr: histogram_quantile(0.9, rate(bulkhead_queue_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenth of the requests to {{ $labels.model }} queue for over 5 s"}
      - alert: BulkheadPreempting
        expr: rate(bulkhead_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The KV pool of {{ $labels.model }} is too small for its load"}
