# mlflow-server.sh with a PostgreSQL and an S3 server of its own. Ports are published on loopback only.
name: libnbl

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose one}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose one}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?choose one}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for keys, and -s3.ip.bind would open a gRPC port with it, where anyone can add a key.
    # So every port stays on the container's loopback, and s3-port passes that one on.
    command: server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port=8334 -s3.port.iceberg=0
    environment: *s3-keys
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]

  s3-port:
    image: alpine/socat:1.8.0.0
    network_mode: service:s3
    command: TCP-LISTEN:8333,fork,reuseaddr TCP:127.0.0.1:8334

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.14-slim
        RUN pip install --no-cache-dir "mlflow==3.19.*" psycopg2-binary boto3
        COPY mlflow-server.sh /
        USER nobody
        CMD ["/mlflow-server.sh"]
    depends_on:
      postgres: { condition: service_healthy }
      s3-port: { condition: service_started }
    environment:
      <<: *s3-keys
      AWS_DEFAULT_REGION: us-east-1
      AWS_ENDPOINT_URL: http://s3:8333
      PGHOST: postgres
      PGUSER: mlflow
      PGPASSWORD: ${PGPASSWORD:?choose one}
      NBL_ARTIFACTS: s3://nbl/artifacts
      NBL_MLFLOW_HOST: 0.0.0.0 # Inside the container.
      MLFLOW_SERVER_ALLOWED_HOSTS: localhost:*,127.0.0.1:*
    ports: ["127.0.0.1:5000:5000"]

volumes:
  postgres:
  s3:
