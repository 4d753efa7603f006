# Chart values for nodes that also run Galactic. Add your fabricInterfaces for routes between nodes.
workloads: [attachments]
transport: srv6
crds:
  # Galactic installs its own, with fields that ours lack.
  attachments: false
ports:
  # Galactic listens on 5180, 5181, 8081, 9179, 9180 and 9182, so only the metrics must move.
  metrics: 9190
