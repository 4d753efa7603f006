apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: serviceroute
  labels:
    app.kubernetes.io/name: serviceroute
spec:
  groups:
    - name: serviceroute
      rules:
        - alert: ServiceRouteQueueWaitHigh
          expr: |
            histogram_quantile(0.99, sum by (node, le) (
              rate(workqueue_queue_duration_seconds_bucket{job="serviceroute"}[5m])
            )) > 1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "Events on {{ $labels.node }} wait over a second to be reconciled."
            runbook: docs/monitoring.md#serviceroutequeuewaithigh
        - alert: ServiceRouteQueueDepthHigh
          expr: max by (node) (workqueue_depth{job="serviceroute"}) > 100
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "The queue on {{ $labels.node }} is not draining."
            runbook: docs/monitoring.md#serviceroutequeuedepthhigh
        - alert: ServiceRouteConsumersUnserved
          expr: sum by (node, reason) (serviceroute_unserved_consumers{job="serviceroute"}) > 0
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "Consumers on {{ $labels.node }} have no route ({{ $labels.reason }})."
            runbook: docs/monitoring.md#servicerouteconsumersunserved
        - alert: ServiceRouteRoutesNotInstalled
          expr: sum by (node, kind) (serviceroute_routes{job="serviceroute", installed="false"}) > 0
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.kind }} routes are missing from the kernel on {{ $labels.node }}."
            runbook: docs/monitoring.md#servicerouteroutesnotinstalled
        - alert: ServiceRoutePoliciesConflict
          expr: max(serviceroute_policies{job="serviceroute", reason="ConflictingPolicies"}) > 0
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: "Conflicting policies have lost all their routes."
            runbook: docs/monitoring.md#serviceroutepoliciesconflict
        - alert: ServiceRouteWatchStale
          expr: |
            time() - min by (node) (
              serviceroute_store_last_contact_timestamp_seconds{job="serviceroute"}
            ) > 180
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "The agent on {{ $labels.node }} is not following the API server."
            runbook: docs/monitoring.md#serviceroutewatchstale
        - alert: ServiceRouteMapNearlyFull
          expr: |
            max by (node, map) (
              serviceroute_map_entries{job="serviceroute"} / serviceroute_map_capacity{job="serviceroute"}
            ) > 0.8
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "The {{ $labels.map }} map on {{ $labels.node }} is over 80% full."
            runbook: docs/monitoring.md#serviceroutemapnearlyfull
        - alert: ServiceRouteAuditRepairs
          expr: sum by (node) (increase(serviceroute_audit_repairs_total{job="serviceroute"}[30m])) > 0
          labels:
            severity: warning
          annotations:
            summary: "The audit on {{ $labels.node }} had to repair routes."
            runbook: docs/monitoring.md#servicerouteauditrepairs
