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
        - alert: ServiceRouteAgentAbsent
          expr: |
            max by (node) (up{job="serviceroute"}) == 0
            or (max by (node) (kube_node_info) unless max by (node) (up{job="serviceroute"}))
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "No agent answers on {{ $labels.node }}."
            runbook: docs/monitoring.md#servicerouteagentabsent
        - alert: ServiceRouteNoAgents
          expr: absent(up{job="serviceroute"})
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "Prometheus knows of no agent."
            runbook: docs/monitoring.md#serviceroutenoagents
        - alert: ServiceRouteTunnelPeersUnreachable
          expr: max by (node) (serviceroute_tunnel_peers_unreachable{job="serviceroute"}) > 0
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: "Some nodes do not answer {{ $labels.node }} through the tunnel."
            runbook: docs/monitoring.md#serviceroutetunnelpeersunreachable
        - alert: ServiceRouteNRIDisconnected
          expr: min by (node) (serviceroute_nri_connected{job="serviceroute"}) == 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "New pods on {{ $labels.node }} may start before their routes."
            runbook: docs/monitoring.md#serviceroutenridisconnected
        - alert: ServiceRouteRoutesRejected
          expr: max by (reason) (serviceroute_cluster_service_routes{job="serviceroute", reason!="Accepted"}) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "ClusterServiceRoutes are rejected ({{ $labels.reason }})."
            runbook: docs/monitoring.md#servicerouteroutesrejected
        - alert: ServiceRoutePodsUnserved
          expr: sum by (route, reason) (serviceroute_pods_unserved{job="serviceroute", reason!="Expired"}) > 0
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "Route {{ $labels.route }} leaves pods unserved ({{ $labels.reason }})."
            runbook: docs/monitoring.md#serviceroutepodsunserved
        - alert: ServiceRoutePodStartsHeld
          expr: |
            histogram_quantile(0.9, sum by (node, le) (
              rate(serviceroute_pod_start_held_seconds_bucket{job="serviceroute"}[10m])
            )) > 0.25
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "New pods on {{ $labels.node }} wait long for their routes."
            runbook: docs/monitoring.md#serviceroutepodstartsheld
        - alert: ServiceRouteDropsHigh
          expr: |
            sum by (route) (rate(serviceroute_route_drops_total{job="serviceroute"}[5m])) > 1
            and sum by (route) (rate(serviceroute_route_drops_total{job="serviceroute"}[5m]))
              > 0.05 * sum by (route) (rate(serviceroute_route_packets_total{job="serviceroute"}[5m]))
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "Route {{ $labels.route }} is dropping packets."
            runbook: docs/monitoring.md#serviceroutedropshigh
        - alert: ServiceRouteRateLimited
          expr: sum by (node) (rate(serviceroute_packets_total{job="serviceroute", outcome="rate_limited"}[5m])) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "Pods on {{ $labels.node }} keep exceeding a route's limit on new flows."
            runbook: docs/monitoring.md#servicerouteratelimited
        - alert: ServiceRouteFlowsRefused
          expr: sum by (node) (rate(serviceroute_packets_total{job="serviceroute", outcome="flows_full"}[5m])) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "New flows on {{ $labels.node }} find no room."
            runbook: docs/monitoring.md#servicerouteflowsrefused
        - alert: ServiceRouteQueueWaitHigh
          expr: |
            histogram_quantile(0.99, sum by (node, controller, le) (
              rate(workqueue_queue_duration_seconds_bucket{job="serviceroute"}[5m])
            )) > 1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "Events on {{ $labels.node }} wait over a second to be reconciled."
            runbook: docs/monitoring.md#serviceroutequeuewaithigh
        - alert: ServiceRouteQueueDepthHigh
          expr: sum by (node) (workqueue_depth{job="serviceroute"}) > 100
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
        - alert: ServiceRoutePodsUnconfined
          expr: sum by (node) (serviceroute_pods_unconfined{job="serviceroute"}) > 0
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: "Pods of confined namespaces are not confined on {{ $labels.node }}."
            runbook: docs/monitoring.md#serviceroutepodsunconfined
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
        # The flow table fills with answered queries by design; ServiceRouteFlowsRefused covers it.
        - alert: ServiceRouteMapNearlyFull
          expr: |
            max by (node, map) (
              serviceroute_map_entries{job="serviceroute", map!="flows"} / serviceroute_map_capacity{job="serviceroute"}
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
