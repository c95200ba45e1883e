# Three replicas behind a round-robin balancer, with PostgreSQL and an S3 server, on one machine.
# In production each replica has a machine and an engine of its own. See docs/cluster.md.
#
#   export HOLDOVER_TOKEN=$(openssl rand -hex 32) PASSWORD=$(openssl rand -hex 16)
#   docker compose -f docker/compose.cluster.yaml up -d
x-settings: &settings
  HOLDOVER_TOKEN: ${HOLDOVER_TOKEN:?set HOLDOVER_TOKEN}
  HOLDOVER_CATALOG_URL: postgres://holdover:${PASSWORD:?set PASSWORD}@postgres/holdover
  HOLDOVER_STORE_URL: s3://holdover
  HOLDOVER_SANDBOX__IMAGE: ${HOLDOVER_SANDBOX__IMAGE:-}
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: holdover
  AWS_SECRET_ACCESS_KEY: ${PASSWORD}

x-replica: &replica
  build:
    context: ..
    dockerfile: docker/Dockerfile
  # It exits if the database or the bucket is not up yet.
  restart: unless-stopped
  stop_grace_period: 90s
  depends_on: [postgres, s3]
  volumes:
    - /var/run/docker.sock:/var/run/docker.sock

services:
  one:
    <<: *replica
    environment:
      <<: *settings
      HOLDOVER_REPLICA: one
      HOLDOVER_ADVERTISE_URL: http://one:7878
  two:
    <<: *replica
    environment:
      <<: *settings
      HOLDOVER_REPLICA: two
      HOLDOVER_ADVERTISE_URL: http://two:7878
  three:
    <<: *replica
    environment:
      <<: *settings
      HOLDOVER_REPLICA: three
      HOLDOVER_ADVERTISE_URL: http://three:7878

  balancer:
    image: nginx:stable
    restart: unless-stopped
    depends_on: [one, two, three]
    ports:
      - "127.0.0.1:7878:7878"
    volumes:
      - ./balancer.conf:/etc/nginx/nginx.conf:ro

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: holdover
      POSTGRES_PASSWORD: ${PASSWORD}
    volumes:
      - catalog:/var/lib/postgresql/data

  s3:
    image: ${S3_IMAGE:-minio/minio}
    restart: unless-stopped
    # A folder of its data directory is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/holdover && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: holdover
      MINIO_ROOT_PASSWORD: ${PASSWORD}
    volumes:
      - snapshots:/data

volumes:
  catalog:
  snapshots:
