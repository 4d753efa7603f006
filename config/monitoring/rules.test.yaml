# For `promtool test rules`, beside a rules.yaml that holds the spec of prometheusrule.yaml.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: an agent that is down and a node without one, but not a restart
    interval: 1m
    input_series:
      - series: up{job="serviceroute", node="a"}
        values: 0+0x30
      - series: up{job="serviceroute", node="b"}
        values: 1+0x3 0 0 1+0x24
      - series: kube_node_info{node="b"}
        values: 1+0x30
      - series: kube_node_info{node="c"}
        values: 1+0x30
    alert_rule_test:
      - alertname: ServiceRouteAgentAbsent
        eval_time: 4m
        exp_alerts: []
      - alertname: ServiceRouteAgentAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: No agent answers on a.
              runbook: docs/monitoring.md#servicerouteagentabsent
          - exp_labels: {node: c, severity: critical}
            exp_annotations:
              summary: No agent answers on c.
              runbook: docs/monitoring.md#servicerouteagentabsent

  - name: no target at all
    interval: 1m
    input_series:
      - series: up{job="other"}
        values: 1+0x30
    alert_rule_test:
      - alertname: ServiceRouteNoAgents
        eval_time: 4m
        exp_alerts: []
      - alertname: ServiceRouteNoAgents
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: serviceroute, severity: critical}
            exp_annotations:
              summary: Prometheus knows of no agent.
              runbook: docs/monitoring.md#serviceroutenoagents

  - name: a blocked tunnel port, but not a short silence
    interval: 1m
    input_series:
      - series: serviceroute_tunnel_peers_unreachable{job="serviceroute", node="a"}
        values: 1+0x30
      - series: serviceroute_tunnel_peers_unreachable{job="serviceroute", node="b"}
        values: 0 0 0 1 0+0x25
    alert_rule_test:
      - alertname: ServiceRouteTunnelPeersUnreachable
        eval_time: 1m
        exp_alerts: []
      - alertname: ServiceRouteTunnelPeersUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: Some nodes do not answer a through the tunnel.
              runbook: docs/monitoring.md#serviceroutetunnelpeersunreachable

  - name: a runtime without NRI, but not one that restarts
    interval: 1m
    input_series:
      - series: serviceroute_nri_connected{job="serviceroute", node="a"}
        values: 0+0x30
      - series: serviceroute_nri_connected{job="serviceroute", node="b"}
        values: 1+0x5 0 1+0x23
    alert_rule_test:
      - alertname: ServiceRouteNRIDisconnected
        eval_time: 4m
        exp_alerts: []
      - alertname: ServiceRouteNRIDisconnected
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: New pods on a may start before their routes.
              runbook: docs/monitoring.md#serviceroutenridisconnected

  - name: one alert for a rejection that every node sees
    interval: 1m
    input_series:
      - series: serviceroute_cluster_service_routes{job="serviceroute", node="a", reason="ServiceNotFound"}
        values: 1+0x30
      - series: serviceroute_cluster_service_routes{job="serviceroute", node="b", reason="ServiceNotFound"}
        values: 1+0x30
      - series: serviceroute_cluster_service_routes{job="serviceroute", node="a", reason="Accepted"}
        values: 5+0x30
    alert_rule_test:
      - alertname: ServiceRouteRoutesRejected
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteRoutesRejected
        eval_time: 11m
        exp_alerts:
          - exp_labels: {reason: ServiceNotFound, severity: warning}
            exp_annotations:
              summary: ClusterServiceRoutes are rejected (ServiceNotFound).
              runbook: docs/monitoring.md#servicerouteroutesrejected

  - name: pods without a producer, but not those whose access has ended
    interval: 1m
    input_series:
      - series: serviceroute_pods_unserved{job="serviceroute", node="a", route="dns", reason="NoProducer"}
        values: 3+0x30
      - series: serviceroute_pods_unserved{job="serviceroute", node="b", route="dns", reason="NoProducer"}
        values: 2+0x30
      - series: serviceroute_pods_unserved{job="serviceroute", node="a", route="loan", reason="Expired"}
        values: 1+0x30
    alert_rule_test:
      - alertname: ServiceRoutePodsUnserved
        eval_time: 4m
        exp_alerts: []
      - alertname: ServiceRoutePodsUnserved
        eval_time: 6m
        exp_alerts:
          - exp_labels: {route: dns, reason: NoProducer, severity: critical}
            exp_annotations:
              summary: Route dns leaves pods unserved (NoProducer).
              runbook: docs/monitoring.md#serviceroutepodsunserved

  - name: slow pod starts on one node
    interval: 1m
    input_series:
      - series: serviceroute_pod_start_held_seconds_bucket{job="serviceroute", node="a", le="0.25"}
        values: 0+5x30
      - series: serviceroute_pod_start_held_seconds_bucket{job="serviceroute", node="a", le="1.0"}
        values: 0+10x30
      - series: serviceroute_pod_start_held_seconds_bucket{job="serviceroute", node="a", le="+Inf"}
        values: 0+10x30
      - series: serviceroute_pod_start_held_seconds_bucket{job="serviceroute", node="b", le="0.25"}
        values: 0+10x30
      - series: serviceroute_pod_start_held_seconds_bucket{job="serviceroute", node="b", le="1.0"}
        values: 0+10x30
      - series: serviceroute_pod_start_held_seconds_bucket{job="serviceroute", node="b", le="+Inf"}
        values: 0+10x30
    alert_rule_test:
      - alertname: ServiceRoutePodStartsHeld
        eval_time: 14m
        exp_alerts: []
      - alertname: ServiceRoutePodStartsHeld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: New pods on a wait long for their routes.
              runbook: docs/monitoring.md#serviceroutepodstartsheld

  - name: a route that drops much, but neither a busy one nor a trickle
    interval: 1m
    input_series:
      - series: serviceroute_route_drops_total{job="serviceroute", node="a", route="dns"}
        values: 0+600x30
      - series: serviceroute_route_packets_total{job="serviceroute", node="a", route="dns", direction="request"}
        values: 0+600x30
      - series: serviceroute_route_drops_total{job="serviceroute", node="a", route="busy"}
        values: 0+600x30
      - series: serviceroute_route_packets_total{job="serviceroute", node="a", route="busy", direction="request"}
        values: 0+600000x30
      - series: serviceroute_route_drops_total{job="serviceroute", node="a", route="idle"}
        values: 0+6x30
      - series: serviceroute_route_packets_total{job="serviceroute", node="a", route="idle", direction="request"}
        values: 0+0x30
    alert_rule_test:
      - alertname: ServiceRouteDropsHigh
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteDropsHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {route: dns, severity: warning}
            exp_annotations:
              summary: Route dns is dropping packets.
              runbook: docs/monitoring.md#serviceroutedropshigh

  - name: a lasting excess of new flows, but not a burst
    interval: 1m
    input_series:
      - series: serviceroute_packets_total{job="serviceroute", node="a", outcome="rate_limited"}
        values: 0+100x30
      - series: serviceroute_packets_total{job="serviceroute", node="b", outcome="rate_limited"}
        values: 0+0x17 5000+0x12
    alert_rule_test:
      - alertname: ServiceRouteRateLimited
        eval_time: 14m
        exp_alerts: []
      - alertname: ServiceRouteRateLimited
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: Pods on a keep exceeding a route's limit on new flows.
              runbook: docs/monitoring.md#servicerouteratelimited

  - name: flows that find no room
    interval: 1m
    input_series:
      - series: serviceroute_packets_total{job="serviceroute", node="a", outcome="flows_full"}
        values: 0+100x30
      - series: serviceroute_packets_total{job="serviceroute", node="b", outcome="request"}
        values: 0+100x30
    alert_rule_test:
      - alertname: ServiceRouteFlowsRefused
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteFlowsRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: New flows on a find no room.
              runbook: docs/monitoring.md#servicerouteflowsrefused

  - name: slow reconciles in one controller
    interval: 1m
    input_series:
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", controller="producerset", le="1.0"}
        values: 0+90x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", controller="producerset", le="2.5"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", controller="producerset", le="+Inf"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", controller="clusterserviceroute", le="1.0"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", controller="clusterserviceroute", le="2.5"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", controller="clusterserviceroute", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - alertname: ServiceRouteQueueWaitHigh
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteQueueWaitHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, controller: producerset, severity: warning}
            exp_annotations:
              summary: Events on a wait over a second to be reconciled.
              runbook: docs/monitoring.md#serviceroutequeuewaithigh

  - name: a lasting backlog across controllers, but neither a burst nor another program's queue
    interval: 1m
    input_series:
      - series: workqueue_depth{job="serviceroute", node="a", controller="serviceroutepolicy"}
        values: 60+0x30
      - series: workqueue_depth{job="serviceroute", node="a", controller="clusterserviceroute"}
        values: 60+0x30
      - series: workqueue_depth{job="serviceroute", node="b"}
        values: 0+0x12 2000+0x3 0+0x12
      - series: workqueue_depth{job="other", node="c"}
        values: 500+0x30
    alert_rule_test:
      - alertname: ServiceRouteQueueDepthHigh
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteQueueDepthHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The queue on a is not draining.
              runbook: docs/monitoring.md#serviceroutequeuedepthhigh

  - name: consumers without a producer
    interval: 1m
    input_series:
      - series: serviceroute_unserved_consumers{job="serviceroute", node="a", reason="NoProducer"}
        values: 3+0x30
      - series: serviceroute_unserved_consumers{job="serviceroute", node="a", reason="SIDUnavailable"}
        values: 0+0x30
    alert_rule_test:
      - alertname: ServiceRouteConsumersUnserved
        eval_time: 4m
        exp_alerts: []
      - alertname: ServiceRouteConsumersUnserved
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: a, reason: NoProducer, severity: critical}
            exp_annotations:
              summary: Consumers on a have no route (NoProducer).
              runbook: docs/monitoring.md#servicerouteconsumersunserved

  - name: planned routes that are not in the kernel
    interval: 1m
    input_series:
      - series: serviceroute_routes{job="serviceroute", node="a", kind="RemoteConsumer", installed="false"}
        values: 2+0x30
      - series: serviceroute_routes{job="serviceroute", node="a", kind="Local", installed="false"}
        values: 0+0x30
      - series: serviceroute_routes{job="serviceroute", node="a", kind="Local", installed="true"}
        values: 40+0x30
    alert_rule_test:
      - alertname: ServiceRouteRoutesNotInstalled
        eval_time: 4m
        exp_alerts: []
      - alertname: ServiceRouteRoutesNotInstalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: a, kind: RemoteConsumer, severity: critical}
            exp_annotations:
              summary: RemoteConsumer routes are missing from the kernel on a.
              runbook: docs/monitoring.md#servicerouteroutesnotinstalled

  - name: one alert for a conflict that every node sees
    interval: 1m
    input_series:
      - series: serviceroute_policies{job="serviceroute", node="a", reason="ConflictingPolicies"}
        values: 0+0x4 2+0x25
      - series: serviceroute_policies{job="serviceroute", node="b", reason="ConflictingPolicies"}
        values: 0+0x4 2+0x25
      - series: serviceroute_policies{job="serviceroute", node="a", reason="Accepted"}
        values: 60+0x30
    alert_rule_test:
      - alertname: ServiceRoutePoliciesConflict
        eval_time: 6m
        exp_alerts: []
      - alertname: ServiceRoutePoliciesConflict
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Conflicting policies have lost all their routes.
              runbook: docs/monitoring.md#serviceroutepoliciesconflict

  - name: one kind that falls silent
    interval: 1m
    input_series:
      - series: serviceroute_store_last_contact_timestamp_seconds{job="serviceroute", node="a", kind="VPC"}
        values: 0+60x5 300+0x24
      - series: serviceroute_store_last_contact_timestamp_seconds{job="serviceroute", node="a", kind="VPCAttachment"}
        values: 0+60x30
      - series: serviceroute_store_last_contact_timestamp_seconds{job="serviceroute", node="b", kind="VPC"}
        values: 0+60x30
    alert_rule_test:
      - alertname: ServiceRouteWatchStale
        eval_time: 13m
        exp_alerts: []
      - alertname: ServiceRouteWatchStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: The agent on a is not following the API server.
              runbook: docs/monitoring.md#serviceroutewatchstale

  - name: one map near its capacity, but not a full flow table
    interval: 1m
    input_series:
      - series: serviceroute_map_entries{job="serviceroute", node="a", map="routes"}
        values: 60000+0x30
      - series: serviceroute_map_capacity{job="serviceroute", node="a", map="routes"}
        values: 65536+0x30
      - series: serviceroute_map_entries{job="serviceroute", node="a", map="flows"}
        values: 229376+0x30
      - series: serviceroute_map_capacity{job="serviceroute", node="a", map="flows"}
        values: 262144+0x30
    alert_rule_test:
      - alertname: ServiceRouteMapNearlyFull
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteMapNearlyFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: a, map: routes, severity: warning}
            exp_annotations:
              summary: The routes map on a is over 80% full.
              runbook: docs/monitoring.md#serviceroutemapnearlyfull

  - name: a single repair
    interval: 1m
    input_series:
      - series: serviceroute_audit_repairs_total{job="serviceroute", node="a"}
        values: 0+0x9 1+0x50
      - series: serviceroute_audit_repairs_total{job="serviceroute", node="b"}
        values: 0+0x60
    alert_rule_test:
      - alertname: ServiceRouteAuditRepairs
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The audit on a had to repair routes.
              runbook: docs/monitoring.md#servicerouteauditrepairs
      - alertname: ServiceRouteAuditRepairs
        eval_time: 45m
        exp_alerts: []

  - name: a pod that stays unconfined, but not one that is starting
    interval: 1m
    input_series:
      - series: serviceroute_pods_unconfined{job="serviceroute", node="a"}
        values: 1+0x30
      - series: serviceroute_pods_unconfined{job="serviceroute", node="b"}
        values: 0 0 0 1 0+0x25
    alert_rule_test:
      - alertname: ServiceRoutePodsUnconfined
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: Pods of confined namespaces are not confined on a.
              runbook: docs/monitoring.md#serviceroutepodsunconfined
