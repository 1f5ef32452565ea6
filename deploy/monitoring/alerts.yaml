# Prometheus alert rules. Each has an entry in docs/operations.md.
groups:
  - name: gresgate
    rules:
      - alert: GresgateHasNoLeader
        expr: >-
          (max(gresgate_leader) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of gresgate leads"
          runbook: docs/operations.md#gresgatehasnoleader
      - alert: GresgateLoopsFail
        expr: >-
          sum(increase(gresgate_loop_restarts_total[15m])) > 0 or sum(rate(gresgate_reconcile_errors_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "gresgate's loops keep failing"
          runbook: docs/operations.md#gresgateloopsfail
      - alert: GresgateSlurmStateIsOld
        expr: >-
          max(gresgate_slurm_state_age_seconds) > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "gresgate cannot read Slurm's jobs"
          runbook: docs/operations.md#gresgateslurmstateisold
      - alert: GresgateBrakeIsOn
        expr: >-
          max(gresgate_braked_pods) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pods have lost their Slurm jobs, and their deletion waits for an admin"
          runbook: docs/operations.md#gresgatebrakeison
      - alert: GresgatePodHasNoJob
        expr: >-
          max by (pod_namespace, pod_name, node) (gresgate_pod_without_job) > 0
        labels: {severity: critical}
        annotations:
          summary: "Pod {{ $labels.pod_namespace }}/{{ $labels.pod_name }} has a GPU of Slurm's node {{ $labels.node }} without a job"
          runbook: docs/operations.md#gresgatepodhasnojob
      - alert: GresgatePodsAreStuck
        expr: >-
          max by (reason) (gresgate_oldest_wait_seconds{reason=~"NotSeenYet|NodesUnavailable|ProfileNotListed|ClaimRefused|LoanFailed|PoolFailed"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod has waited long with {{ $labels.reason }}"
          runbook: docs/operations.md#gresgatepodsarestuck
      - alert: GresgateNodesCannotCarve
        expr: >-
          max(gresgate_closed_nodes) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "A node whose GPUs the agent hands out can take no pod"
          runbook: docs/operations.md#gresgatenodescannotcarve
      - alert: GresgateLoanIsNotReturned
        expr: >-
          max by (node, slurm_job) (gresgate_loan_due_back) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The GPU that Slurm job {{ $labels.slurm_job }} borrowed on node {{ $labels.node }} cannot go back to Slurm"
          runbook: docs/operations.md#gresgateloanisnotreturned
      - alert: GresgatePoolIsNotDeleted
        expr: >-
          max(gresgate_cloud_pools{phase="Deleting"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A cloud pool has been in deletion for an hour"
          runbook: docs/operations.md#gresgatepoolisnotdeleted
      - alert: GresgateCertificateExpires
        expr: >-
          min(gresgate_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The webhook's certificate expires within a week"
          runbook: docs/operations.md#gresgatecertificateexpires
      - alert: GresgateTokenExpires
        expr: >-
          min(gresgate_token_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The Slurm token expires within a week"
          runbook: docs/operations.md#gresgatetokenexpires
      - alert: GresgateIsPaused
        expr: >-
          max(gresgate_paused) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Deletions have been paused for an hour, so pods may outlive their Slurm jobs"
          runbook: docs/operations.md#gresgateispaused
      - alert: GresgateGpuIsFaulty
        expr: >-
          max by (node, gpu) (gresgate_cordoned_gpu{cause="fault"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of node {{ $labels.node }} has reported a fatal error, and is cordoned"
          runbook: docs/operations.md#gresgategpuisfaulty
