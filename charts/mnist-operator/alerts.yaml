# A plain Prometheus rule file. With monitoring.enabled, the chart wraps it in a PrometheusRule.
# Every rule drops the pod's labels, so that a restart of a worker or of the operator is the same alert.
groups:
  - name: mnist-operator
    rules:
      # Either source of progress keeps it quiet: Prometheus or the operator may be cut off from the pods.
      # A script that has never made a step may have no optimizer.
      - alert: MnistRunStalled
        expr: |
          max by (run_namespace, run) (mnist_run_phase{phase="Running"}) == 1
          unless on (run_namespace, run) time() - mnist_train_last_step_timestamp_seconds < 120
          unless on (run_namespace, run) changes(mnist_run_step[2m]) > 0
          unless on (run_namespace, run) (
            mnist_run_info{model="script"} unless on (run_namespace, run) mnist_run_step > 0
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run_namespace }}/{{ $labels.run }} has made no step for minutes.
          description: >-
            Read its workers' logs. It restarts by itself after spec.recovery.stallTimeoutSeconds,
            and status.lastFailure then names the rank that stopped.

      # For a day only, because a failed run's resource may stay for good.
      - alert: MnistRunFailed
        expr: |
          max by (run_namespace, run, reason) (mnist_run_reason)
          and on (run_namespace, run) mnist_run_phase{phase="Failed"} == 1
          unless on (run_namespace, run) time() - mnist_run_completion_timestamp_seconds > 86400
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run_namespace }}/{{ $labels.run }} failed with {{ $labels.reason }}.
          description: >-
            `kubectl get mnist -n {{ $labels.run_namespace }} {{ $labels.run }} -o wide` gives the cause
            and the fix. A new run with spec.resumeFrom continues from its last checkpoint.

      # Waiting in a queue is no fault, and the 15 minutes begin when it admits the run.
      - alert: MnistRunPending
        expr: |
          max by (run_namespace, run) (mnist_run_phase{phase=~"Pending|Starting|Restarting"}) == 1
          unless on (run_namespace, run) mnist_run_reason{reason="Queued"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run_namespace }}/{{ $labels.run }} has been waiting to train for 15 minutes.
          description: >-
            `kubectl get mnist -n {{ $labels.run_namespace }} {{ $labels.run }} -o wide` says what it
            waits for, and how to mend that.

      # Not increase(), which misses the first restart of each cause: its series begins at 1.
      - alert: MnistRunRestartLoop
        expr: |
          sum by (run_namespace, run) (
            max by (run_namespace, run, cause) (
              mnist_run_restarts_total{cause!~"SpecChanged|Yielded|StartTimeout|Resized|Moved"}
            )
            - (
              max by (run_namespace, run, cause) (max_over_time(mnist_run_restarts_total[1h] offset 30m))
              or 0 * max by (run_namespace, run, cause) (mnist_run_restarts_total)
            )
          ) >= 3
          unless on (run_namespace, run) mnist_run_phase{phase=~"Succeeded|Failed|Suspended"} == 1
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run_namespace }}/{{ $labels.run }} restarted {{ $value }} times in 30 minutes.
          description: >-
            status.restartsByCause and status.lastFailure say why. Set spec.suspend while you mend it,
            or the run may use up spec.recovery.maxRestarts.

      # A risk costs nothing yet. A run that does not train keeps its last findings, which then harm nobody.
      - alert: MnistRunFinding
        expr: |
          max by (run_namespace, run, kind, node) (
            mnist_run_finding >= 0.2 or mnist_run_finding{kind=~"MemoryGrowth|LowSharedMemory"}
          )
          and on (run_namespace, run) mnist_run_phase{phase="Running"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Run {{ $labels.run_namespace }}/{{ $labels.run }} has the finding
            {{ $labels.kind }}{{ with $labels.node }} on node {{ . }}{{ end }}.
          description: >-
            It {{ if $value }}costs {{ $value | humanizePercentage }} of the run's time{{ else }}may crash the run{{ end }}.
            `kubectl mnist why -n {{ $labels.run_namespace }} {{ $labels.run }}` gives the cause and the remedy.

      # The second half is for runs that save only by steps.
      - alert: MnistCheckpointStale
        expr: |
          max by (run_namespace, run) (
            mnist_checkpoint_age_seconds > 3 * (mnist_checkpoint_interval_seconds > 0) + 60
            or
            mnist_checkpoint_age_seconds > 600 and increase(mnist_checkpoint_failures_total[10m]) > 0
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run_namespace }}/{{ $labels.run }} is not saving checkpoints.
          description: >-
            A restart would lose all work since the last one. status.checkpoint.error says why:
            free space on the volume, or mend the S3 server or its keys.

      - alert: MnistOperatorDown
        expr: absent(mnist_operator_queue_depth)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The MNIST operator is down, or Prometheus does not scrape it.
          description: >-
            Training goes on, but no run starts, restarts or reports. Look at
            `kubectl get pods -A -l app.kubernetes.io/name=mnist-operator,app.kubernetes.io/component=operator`
            and at their logs.
