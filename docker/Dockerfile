# Bulkhead on NVIDIA's Triton image, for GPUs. From the repository's root:
#   docker build -f docker/Dockerfile -t bulkhead .
ARG TRITON_RELEASE=26.12
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3

# The Triton language builds a small launcher with a C compiler when it first runs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN python3 -m venv /opt/bulkhead \
    && /opt/bulkhead/bin/pip install --no-cache-dir -c /src/constraints.txt /src

# As in text-generation-inference's image: the entry point, its arguments, the cache, the port, and a rank for each GPU.
COPY docker/text-generation-launcher /usr/local/bin/
ENV PATH=/opt/bulkhead/bin:$PATH HF_HOME=/data PORT=80 SHARDED=true \
    BULKHEAD_CACHE=/data/bulkhead BULKHEAD_HOSTNAME=0.0.0.0
VOLUME /data
EXPOSE 80 8000 8001 8002
ENTRYPOINT ["text-generation-launcher"]
