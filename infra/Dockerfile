# The image for rayjob.yaml. NOT BUILT OR RUN. From the repository's root:
#
#   docker build --file infra/Dockerfile --tag REGISTRY/libnbl .
#
# torch's wheels bring their own CUDA libraries, so the node supplies only the driver.
FROM python:3.14-slim

# KubeRay's health probes may call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/libnbl
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY libnbl libnbl
RUN pip install --no-cache-dir --constraint constraints.txt .

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# A Ray head asks the clouds' metadata addresses who it is, unless its home has this file.
RUN echo '{}' >ray_bootstrap_config.yaml
# As in libnbl/engine/on_ray/settings.py: no usage reports, no endless retries, and memory that is reused between batches.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0 RAY_task_oom_retries=2 \
    MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=536870912 HF_HUB_DISABLE_TELEMETRY=1
