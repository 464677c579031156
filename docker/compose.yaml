# docker compose -f docker/compose.yaml up gpu     (or: up cpu)
x-server: &server
  init: true
  restart: unless-stopped
  shm_size: 1gb
  stop_grace_period: 10m
  environment:
    - BULKHEAD_MODEL_ID
    - BULKHEAD_NUM_SHARD
    - HF_TOKEN
  volumes:
    - models:/data
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1/health')"]
    start_period: 30m

services:
  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: .., dockerfile: docker/Dockerfile}
    ports: ["127.0.0.1:3000:80", "127.0.0.1:8000-8002:8000-8002"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    ports: ["127.0.0.1:3000:80"]

volumes:
  models:
