# Each hospital starts only its own site. docs/operations.md says what goes in .env.
#   docker compose --profile source up -d
#   docker compose --profile target up -d
name: sfada

x-sfada: &sfada
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: ${SFADA_EXTRAS:-}
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local

x-inside: &inside
  <<: *sfada
  # Raw, because Compose otherwise reads a $ in a password as the start of a variable.
  env_file: &env-file
    - {path: .env, required: false, format: raw}

x-database: &database
  image: postgres:15-bookworm
  restart: unless-stopped
  user: postgres
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: *logging
  env_file: *env-file
  # The raw value from .env takes precedence over the interpolated one, here and in the site's settings.
  # Compose cannot select one raw value, so the site's other secrets are unset before PostgreSQL starts.
  entrypoint:
    - bash
    - -c
    - >-
      export POSTGRES_PASSWORD="$${SFADA_DATABASE_PASSWORD:-$$POSTGRES_PASSWORD}";
      unset "$${!SFADA_@}";
      exec docker-entrypoint.sh "$$@"
    - bash
  # By default an error is logged with the values of its row.
  command: [postgres, -c, log_error_verbosity=terse]
  environment:
    POSTGRES_USER: sfada
    POSTGRES_PASSWORD: &password ${SFADA_DATABASE_PASSWORD:?set it in .env; there is no default}
  healthcheck:
    test: [CMD, pg_isready, --host=127.0.0.1, --username=sfada]
    interval: 5s
    start_period: 60s

x-settings: &settings
  PGPASSWORD: *password
  SFADA_IMPORT_ROOT: /imports

x-api-settings: &api-settings
  SFADA_HOST: 0.0.0.0
  SFADA_HOSTNAME: ${SFADA_HOSTNAME:-localhost}
  # Commands run in this container trust the certificate that the site made.
  SSL_CERT_FILE: /data/tls/certificate.pem

x-source-settings: &source-settings
  <<: *settings
  SFADA_DATABASE_URL: ${SFADA_DATABASE_URL:-postgresql://sfada@source-database/sfada}
  SFADA_PUBLISHER_URL: ${SFADA_PUBLISHER_URL:-https://${SFADA_HOSTNAME:-localhost}:8001}

x-target-settings: &target-settings
  <<: *settings
  SFADA_DATABASE_URL: ${SFADA_DATABASE_URL:-postgresql://sfada@target-database/sfada}

x-imports: &imports ${SFADA_IMPORT_FOLDER:-./imports}:/imports:ro
x-certificates: &certificates ${SFADA_CERTIFICATE_FOLDER:-./certificates}:/certificates:ro

services:
  source-database:
    <<: *database
    profiles: [source]
    networks: [source-storage]
    volumes: [source-database:/var/lib/postgresql/data]

  source-api:
    <<: *inside
    profiles: [source]
    command: [source, serve, --api-only, --init]
    environment:
      <<: [*source-settings, *api-settings]
      SFADA_URL: ${SFADA_URL:-https://localhost:8000}
    ports: ["${SFADA_API_ADDRESS:-127.0.0.1}:8000:8000"]
    networks: [source-storage, source-hospital]
    volumes: &source-volumes
      - source-data:/data
      - source-outbox:/data/outbox
      - source-downloads:/data/downloads
      - *imports
      - *certificates
    depends_on:
      source-database: {condition: service_healthy}

  source-worker:
    <<: *inside
    profiles: [source]
    command: [source, worker]
    environment:
      <<: *source-settings
      SFADA_PART: worker
      SFADA_WORKER_NAME: source-worker
    networks: [source-storage, source-hospital]
    volumes: *source-volumes
    depends_on:
      source-api: {condition: service_healthy}

  # The only service that other hospitals reach. It shares no network with the rest, reads no .env, and
  # mounts neither the cases nor the signing key.
  publisher:
    profiles: [source]
    command: [source, publisher]
    environment:
      SFADA_PART: publisher
      SFADA_PUBLISHER_HOST: 0.0.0.0
      SFADA_BEHIND_PROXY: ${SFADA_BEHIND_PROXY:-false}
      FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-}
    extends: {service: "publisher-port-proxy-${SFADA_BEHIND_PROXY:-false}"}
    networks: [partners]
    volumes:
      - source-outbox:/data/outbox:ro
      - source-downloads:/data/downloads
    mem_limit: 1g
    depends_on:
      source-api: {condition: service_healthy}

  # Templates for the publisher's port, since interpolation cannot compare a value. They are never started.
  # Behind a proxy the publisher speaks plain HTTP, so it stays on loopback unless IT names an address.
  publisher-port-proxy-true: &loopback-port
    <<: *sfada
    profiles: [template]
    ports: ["${SFADA_PUBLISHER_ADDRESS:-127.0.0.1}:8001:8001"]
  publisher-port-proxy-True: *loopback-port
  publisher-port-proxy-1: *loopback-port
  publisher-port-proxy-false: &public-port
    <<: *sfada
    profiles: [template]
    ports: ["${SFADA_PUBLISHER_ADDRESS:-}:8001:8001"]
  publisher-port-proxy-False: *public-port
  publisher-port-proxy-0: *public-port

  target-database:
    <<: *database
    profiles: [target]
    networks: [target-storage]
    volumes: [target-database:/var/lib/postgresql/data]

  target-api:
    <<: *inside
    profiles: [target]
    command: [target, serve, --api-only, --init]
    environment:
      <<: [*target-settings, *api-settings]
      SFADA_URL: ${SFADA_URL:-https://localhost:8100}
    ports: ["${SFADA_API_ADDRESS:-127.0.0.1}:8100:8100"]
    networks: [target-storage, target-hospital]
    volumes: &target-volumes
      - target-data:/data
      - *imports
      - *certificates
    depends_on:
      target-database: {condition: service_healthy}

  target-worker:
    <<: *inside
    profiles: [target]
    command: [target, worker]
    environment:
      <<: *target-settings
      SFADA_PART: worker
      SFADA_WORKER_NAME: target-worker
    networks: [target-storage, target-hospital]
    volumes: *target-volumes
    depends_on:
      target-api: {condition: service_healthy}

  # Answers clicks on a Unix socket in the data volume. It has no port, and reaches only the database.
  target-inference:
    <<: *inside
    profiles: [target]
    command: [target, inference]
    environment:
      <<: *target-settings
      SFADA_PART: inference
    # Takes precedence over a training job, which uses every core.
    cpu_shares: 8192
    networks: [target-storage]
    volumes: [target-data:/data]
    depends_on:
      target-api: {condition: service_healthy}

  # Receives DICOM from the senders in SFADA_DICOM_SENDERS. Start it with: --profile target --profile dicom
  target-listener:
    <<: *inside
    profiles: [dicom]
    command: [target, listener]
    environment:
      <<: *target-settings
      SFADA_PART: listener
      SFADA_DICOM_HOST: 0.0.0.0
    ports: ["${SFADA_DICOM_ADDRESS:-127.0.0.1}:${SFADA_DICOM_PORT:-11112}:${SFADA_DICOM_PORT:-11112}"]
    networks: [target-storage, target-hospital]
    volumes:
      - target-data:/data
      - *certificates
    depends_on:
      target-api: {condition: service_healthy}

networks:
  source-storage: {internal: true}
  source-hospital:
  partners:
  target-storage: {internal: true}
  target-hospital:

volumes:
  source-database:
  source-data:
  source-outbox:
  source-downloads:
  target-database:
  target-data:
