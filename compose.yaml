# See docs/deployment.md. POSTGRES_PASSWORD must be set, in the environment or in a .env file.
name: narrowcast

x-narrowcast: &narrowcast
  build: { context: ., target: cpu, args: { EXTRAS: "${NARROWCAST_EXTRAS:-s3}" } }
  environment: &settings
    NARROWCAST_DATABASE_URL: postgresql://narrowcast@postgres/narrowcast
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    # A variable without a value is passed on if it is set.
    NARROWCAST_WEBHOOK_URLS:
    NARROWCAST_WEBHOOK_SECRETS:
    NARROWCAST_RETENTION_DAYS:
    NARROWCAST_BLOB_URL:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_ENDPOINT:
    AWS_ALLOW_HTTP:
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
    environment:
      <<: *settings
      NARROWCAST_ALLOW_HUB:
      HF_TOKEN:
      HF_ENDPOINT:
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

  webgpu-worker:
    <<: *narrowcast
    profiles: [webgpu]
    build: { context: ., target: webgpu }
    command: [worker, --device, "webgpu:0"]
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:-render}"]  # the number of the host's group, which owns the device

volumes:
  postgres:
