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
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: holdover
  AWS_SECRET_ACCESS_KEY: ${PASSWORD}

x-replica: &replica
  build:
    context: ..
    dockerfile: docker/Dockerfile
  # It exits if the database is not up yet.
  restart: unless-stopped
  stop_grace_period: 90s
  depends_on:
    postgres:
      condition: service_started
    bucket:
      condition: service_completed_successfully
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

  # Only its S3 port asks for a password, so publish none of its others.
  s3:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Without preallocation, which the image turns on, an empty bucket takes no disk.
    command: server -s3 -ip=s3 -dir=/data -volume.max=0 -master.volumeSizeLimitMB=1024 -master.volumePreallocate=false
    environment:
      AWS_ACCESS_KEY_ID: holdover
      AWS_SECRET_ACCESS_KEY: ${PASSWORD}
    volumes:
      - snapshots:/data

  # Makes the bucket, and has its writes synced to disk, as a receipt promises.
  bucket:
    image: *seaweedfs
    depends_on: [s3]
    entrypoint:
      - sh
      - -c
      - |
        ask() { echo "$$1" | weed shell -master=s3:9333; }
        until ask 's3.bucket.list' | grep -qw holdover; do ask 's3.bucket.create -name holdover'; sleep 1; done
        ask 'fs.configure -locationPrefix=/buckets/holdover/ -fsync -apply' | grep '"fsync": *true'

volumes:
  catalog:
  snapshots:
