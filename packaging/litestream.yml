# A config for `swamp-sidecar replicate`; docs/configuration.md has every key.
# Check it with: swamp-sidecar databases -config /etc/litestream.yml

dbs:
  - path: /var/lib/app/app.db
    replica:
      # Or gs://bucket/app, or file:///mnt/backup/app. Credentials come from the environment.
      url: s3://bucket/app

# For `sync`, `list` and `status`. The systemd unit creates the folder.
socket:
  enabled: true
  path: /run/swamp-sidecar/control.sock

# A restore reaches a week back.
snapshot:
  interval: 24h
  retention: 168h

# Every day, restore the replica and compare it with the database.
validation:
  interval: 24h

# Health checks, and metrics for the Prometheus rules in alerts.yml.
# addr: 127.0.0.1:9090
