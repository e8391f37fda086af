# docker build --target cpu  -t baton:cpu  .
# docker build --target cuda -t baton:cuda .
#
# BASE replaces the base of the target that is built. For cpu it needs Python 3.11 or later with
# venv. For cuda it is an Ubuntu or Debian image with nvcc. pip follows the base's own settings,
# so a base can point it at a mirror.
ARG BASE
# More of pyproject.toml's extras, separated by spaces: "ray" makes an image for KubeRay.
ARG EXTRAS=""

FROM ${BASE:-python:3.12-slim-bookworm} AS cpu
ARG EXTRAS
COPY pyproject.toml constraints.txt deploy/image/install-dependencies /src/
RUN /src/install-dependencies cpu kubernetes otel $EXTRAS
COPY . /src
RUN /opt/baton/bin/pip install --no-cache-dir --no-deps /src \
 && install -d -o 10001 -g 10001 /cache /weights \
 && echo 'baton:x:10001:10001::/cache:/usr/sbin/nologin' >>/etc/passwd
ENV PATH=/opt/baton/bin:$PATH HOME=/cache HF_HOME=/weights HF_HUB_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /cache
ENTRYPOINT ["baton"]

# The devel image, because FlashInfer compiles kernels with nvcc on first use.
FROM ${BASE:-nvidia/cuda:13.0.2-devel-ubuntu24.04} AS cuda
ARG EXTRAS
# Triton compiles against Python.h. NIXL's UCX takes libefa from ibverbs-providers.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates g++ ibverbs-providers ibverbs-utils python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt deploy/image/install-dependencies /src/
RUN /src/install-dependencies cuda kubernetes otel $EXTRAS
COPY . /src
RUN /opt/baton/bin/pip install --no-cache-dir --no-deps /src \
 && install -d -o 10001 -g 10001 /cache /weights \
 && echo 'baton:x:10001:10001::/cache:/usr/sbin/nologin' >>/etc/passwd
ENV PATH=/opt/baton/bin:$PATH HOME=/cache HF_HOME=/weights HF_HUB_DISABLE_TELEMETRY=1
# Every compiler's cache is under /cache: keep that folder, and a later start compiles nothing.
ENV TRITON_CACHE_DIR=/cache/triton \
    FLASHINFER_WORKSPACE_BASE=/cache/flashinfer \
    CUTE_DSL_CACHE_DIR=/cache/cute \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    CUDA_CACHE_PATH=/cache/cuda
USER 10001:10001
WORKDIR /cache
ENTRYPOINT ["baton"]
