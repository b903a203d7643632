#!/bin/bash
# A team's MLflow server, with runs in PostgreSQL and artifacts in S3. Settings come from the environment,
# so that no secret is in a command line; README.md beside this file lists them.
set -euo pipefail

: "${PGHOST:?set it to the PostgreSQL host}" "${PGUSER:?set it}" "${PGPASSWORD:?set it; there is no default}"
: "${NBL_ARTIFACTS:?set it to s3://BUCKET/PREFIX}"
host=${NBL_MLFLOW_HOST:-127.0.0.1}
if [[ $host != 127.0.0.1 ]]; then
    : "${MLFLOW_SERVER_ALLOWED_HOSTS:?the server has no login; to listen beyond loopback, list the names that clients use}"
fi

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI='' MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
# libpq takes the host, port, user and password from the environment.
exec mlflow server --host "$host" --port "${NBL_MLFLOW_PORT:-5000}" --workers "${NBL_MLFLOW_WORKERS:-2}" \
    --backend-store-uri "postgresql+psycopg2:///${PGDATABASE:-mlflow}" --artifacts-destination "$NBL_ARTIFACTS"
