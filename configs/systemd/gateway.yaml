# rankguard gateway --config configs/systemd/gateway.yaml
replica:
  - http://127.0.0.1:8000
port: 8080
drain-timeout: 900
