# VLLM_API_KEY=... docker compose -f deploy/compose.yaml up
services:
  snugllm:
    image: snugllm
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ["${MODEL:-google/gemma-4-E2B-it}", --kv-cache-dtype, int8_per_token_head,
              --disable-access-log-for-endpoints, "/health,/metrics"]
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?Set VLLM_API_KEY to the key that clients must send}
      HF_TOKEN:
    ports: ["8000:8000"]
    volumes:
      - models:/cache/huggingface
      - kernels:/cache/kernels
    shm_size: 1gb # NCCL needs it for --tensor-parallel-size
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 5s
      start_period: 30m # the first start downloads the model
    stop_grace_period: 75s # more than --shutdown-timeout
    restart: unless-stopped

volumes:
  models:
  kernels:
