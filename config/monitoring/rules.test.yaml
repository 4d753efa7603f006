# For `promtool test rules`, beside a rules.yaml that holds the spec of prometheusrule.yaml.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: slow reconciles on one node
    interval: 1m
    input_series:
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", le="1.0"}
        values: 0+90x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", le="2.5"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="a", le="+Inf"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="b", le="1.0"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="b", le="2.5"}
        values: 0+100x30
      - series: workqueue_queue_duration_seconds_bucket{job="serviceroute", node="b", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - alertname: ServiceRouteQueueWaitHigh
        eval_time: 9m
        exp_alerts: []
      - alertname: ServiceRouteQueueWaitHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: Events on a wait over a second to be reconciled.
              runbook: docs/monitoring.md#serviceroutequeuewaithigh

  - name: a lasting backlog, but neither a burst nor another controller's queue
    interval: 1m
    input_series:
      - series: workqueue_depth{job="serviceroute", node="a"}
        values: 500+0x30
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

  - name: one map near its capacity
    interval: 1m
    input_series:
      - series: serviceroute_map_entries{job="serviceroute", node="a", map="routes"}
        values: 60000+0x30
      - series: serviceroute_map_capacity{job="serviceroute", node="a", map="routes"}
        values: 65536+0x30
      - series: serviceroute_map_entries{job="serviceroute", node="a", map="flows"}
        values: 60000+0x30
      - series: serviceroute_map_capacity{job="serviceroute", node="a", map="flows"}
        values: 524288+0x30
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
