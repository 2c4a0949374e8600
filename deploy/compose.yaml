# Two replicas behind nginx: KOBENTO_IMAGE=kobento:VERSION KOBENTO_API_KEY=... docker compose up
x-replica: &replica
  image: ${KOBENTO_IMAGE:?the image that bentoml containerize made}
  command: [serve, --timeout-graceful-shutdown, "30"]
  stop_grace_period: 40s
  restart: unless-stopped
  environment:
    KOBENTO_API_KEY: ${KOBENTO_API_KEY:?the key that clients must send}

services:
  kobento-1: *replica
  kobento-2: *replica
  nginx:
    image: nginx:stable
    depends_on: [kobento-1, kobento-2]
    ports: ["127.0.0.1:3000:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
