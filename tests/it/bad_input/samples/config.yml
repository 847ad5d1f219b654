addr: "127.0.0.1:9090"
socket: {enabled: true, path: /run/app.sock, permissions: 0600}
logging:
  level: warn
snapshot:
  interval: 60m
  retention: 24h
levels:
  - interval: 30s
dbs:
  - path: /data/${NAME}.db
    checkpoint-interval: 1m
    replica: &bucket
      type: s3
      bucket: acme
      path: 'team/db' # a comment
      endpoint: http://127.0.0.1:9000
      part-size: 5MiB
  - dir: /data/tenants
    pattern: "*.db"
    replica:
      <<: *bucket
      path: tenants
