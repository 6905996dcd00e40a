# A whole installation on one machine. See docs/how-to/deploy.md.
name: trialyard

x-shared: &shared
  TRIALYARD_DATABASE_URL: ${TRIALYARD_DATABASE_URL:-postgresql://trialyard:${POSTGRES_PASSWORD:?run ./make-env}@postgres/trialyard}
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTLP_ENDPOINT-http://collector:4318}

x-migrated: &migrated
  migrate: {condition: service_completed_successfully}

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    # Each process of Trialyard takes up to 11.
    command: [postgres, -c, "max_connections=${POSTGRES_CONNECTIONS:-200}"]
    environment:
      POSTGRES_USER: trialyard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    shm_size: 256m
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, trialyard]
      interval: 3s
      start_period: 60s
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 60s
    logging: {driver: local}

  migrate:
    extends: {file: common.yaml, service: trialyard}
    command: [migrate]
    environment: *shared
    depends_on:
      postgres: {condition: service_healthy}
    restart: "no"

  api:
    extends: {file: common.yaml, service: daemon}
    command: [serve, --port, "8321", --slots, "0"]
    environment:
      <<: *shared
      TRIALYARD_API_KEY: ${TRIALYARD_API_KEY:?run ./make-env}
      # For commands that are run in this container.
      TRIALYARD_URL: http://127.0.0.1:8321
    ports: ["${API_ADDRESS:-127.0.0.1:8321}:8321"]
    networks: [default, traces]
    # Not on the collector: traces wait in Postgres while it is away.
    depends_on: *migrated

  worker:
    extends: {file: common.yaml, service: worker}
    environment: *shared
    deploy:
      replicas: ${WORKERS:-1}
    depends_on: *migrated

  collector:
    image: ${COLLECTOR_IMAGE:-otel/opentelemetry-collector:0.136.0}
    # The image has no program that could check its health.
    volumes: ["./collector.yaml:/etc/otelcol/config.yaml:ro"]
    networks: [traces]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    logging: {driver: local}

  phoenix:
    image: ${PHOENIX_IMAGE:-arizephoenix/phoenix:version-20.26.1}
    environment:
      PHOENIX_WORKING_DIR: /data
      PHOENIX_TELEMETRY_ENABLED: "false"
      PHOENIX_ALLOW_EXTERNAL_RESOURCES: "false"
    volumes: ["phoenix:/data"]
    # It shows every transcript, and asks for no password.
    ports: ["127.0.0.1:${PHOENIX_PORT:-6006}:6006"]
    networks: [traces]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:6006/healthz")
      interval: 10s
      start_period: 120s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    logging: {driver: local}

networks:
  traces:

volumes:
  home:
  worker-home:
  blobs:
  postgres:
  phoenix:
