# Prometheus rules for `swamp-sidecar replicate`; docs/monitoring.md explains the metrics.
# They expect its `addr` to be scraped in a job named swamp-sidecar.
groups:
  - name: swamp-sidecar
    rules:
      - alert: SwampSidecarDown
        expr: up{job="swamp-sidecar"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "swamp-sidecar on {{ $labels.instance }} does not answer, so there may be no backup"

      - alert: BackupStalled
        expr: litestream_replication_stalled == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Commits to {{ $labels.db }} are not reaching the replica"
          description: "`swamp-sidecar status` on {{ $labels.instance }} gives the cause."

      - alert: BackupDiskFull
        expr: litestream_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "A full disk has stopped the backup of {{ $labels.db }}"

      - alert: BackupValidationFailed
        expr: litestream_last_verification_failed == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The replica of {{ $labels.db }} did not pass its trial restore"
          description: "`swamp-sidecar verify` on {{ $labels.instance }} says what is wrong."

      # This suits `validation: {interval: 24h}`. It also fires if validation is not turned on.
      - alert: BackupValidationOverdue
        expr: time() - litestream_last_verification_timestamp_seconds > 2 * 86400
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "The replica of {{ $labels.db }} has not passed a trial restore for two days"

      # The rest are for -lease. If one job has several applications, add the label that tells
      # them apart to `by`.
      - alert: NoLeaseHolder
        expr: max by (job) (litestream_lease_role{role="holder"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No instance holds the lease, so the application is not running"

      - alert: StandbyBehind
        expr: litestream_standby_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The standby on {{ $labels.instance }} is not keeping up with the replica"
