# See docs/deployment.md. POSTGRES_PASSWORD must be set, in the environment or in a .env file.
name: narrowcast

x-narrowcast: &narrowcast
  build: { context: ., target: cpu }
  environment:
    NARROWCAST_DATABASE_URL: postgresql://narrowcast@postgres/narrowcast
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    NARROWCAST_WEBHOOK_URLS: ${NARROWCAST_WEBHOOK_URLS:-}
    NARROWCAST_WEBHOOK_SECRETS: ${NARROWCAST_WEBHOOK_SECRETS:-}
    NARROWCAST_RETENTION_DAYS: ${NARROWCAST_RETENTION_DAYS:-}
  depends_on:
    postgres: { condition: service_healthy }
  init: true
  restart: unless-stopped
  stop_grace_period: 30s

services:
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: narrowcast
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, narrowcast]
      interval: 2s
      retries: 30
    restart: unless-stopped

  api:
    <<: *narrowcast
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    ports: ["${NARROWCAST_PUBLISH:-127.0.0.1:8000}:8000"]

  worker:
    <<: *narrowcast
    command: [worker]

  gpu-worker:
    <<: *narrowcast
    profiles: [gpu]
    build: { context: ., target: tensorrt }  # or cuda, which is smaller and runs no TensorRT
    command: [worker, --device, "cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  postgres:
