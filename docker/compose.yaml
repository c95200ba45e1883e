# The server, beside the host's engine. Sandboxes are its siblings on that engine.
#
#   docker compose -f docker/compose.yaml up -d
#   docker compose -f docker/compose.yaml exec holdover cat /var/lib/holdover/token
services:
  holdover:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: holdover
    restart: unless-stopped
    # Longer than `shutdown_timeout`, so that every sandbox is saved.
    stop_grace_period: 90s
    ports:
      - "127.0.0.1:7878:7878"
    environment:
      HOLDOVER_TOKEN: ${HOLDOVER_TOKEN:-}
      HOLDOVER_SANDBOX__IMAGE: ${HOLDOVER_SANDBOX__IMAGE:-}
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      - data:/var/lib/holdover

volumes:
  data:
