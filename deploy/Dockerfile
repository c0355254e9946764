# One image for every node. From the repository's root: docker build -f deploy/Dockerfile -t afresh .
FROM python:3.11-slim-bookworm

# bubblewrap: the code verifier. g++: Triton compiles at run time. procps, wget: the pods' hooks and probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ procps wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.13.15

ARG EXTRAS=vllm,hub,s3
# `cpu` leaves CUDA out. By default torch's wheels bring it, so the base image needs none.
ARG TORCH_BACKEND=
ARG RAY_VERSION=2.61.0

# No virtual environment: a login shell, such as KubeRay may start Ray in, would drop it from PATH.
# Dependencies come first, so that a change of code keeps this layer.
WORKDIR /src
COPY pyproject.toml ./
RUN uv pip install --system --no-cache --compile-bytecode ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"} \
    --requirements pyproject.toml ${EXTRAS:+--extra "$EXTRAS"} "ray[default]==$RAY_VERSION"
COPY . ./
RUN uv pip install --system --no-cache --no-deps .

# A new Docker volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 1000 afresh \
    && install -d -o afresh -g afresh /runs /home/afresh/.cache
USER 1000
WORKDIR /home/afresh
ENV PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
CMD ["afresh", "--help"]
