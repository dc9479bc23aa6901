# docker build --target cpu --tag orchestra:cpu .
# docker build --target cuda --tag orchestra:cuda .
#
# constraints.txt fixes the versions of torch and Ray. `rayVersion` in k8s/ must match it.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
RUN useradd --create-home --uid 1000 ray
WORKDIR /opt/orchestra
COPY constraints.txt ./
# What torch needs, from PyPI. PyTorch's own index has only some versions of these.
RUN pip install --constraint constraints.txt \
    filelock fsspec jinja2 networkx 'setuptools>=77.0.3' sympy typing-extensions

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu "$(grep ^torch== constraints.txt)"
COPY . .
ARG EXTRAS=""
# No virtual environment: Ray would copy all of it for each job that has requirements of its own.
RUN pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"
USER 1000
WORKDIR /home/ray
CMD ["orchestra", "--help"]

FROM base AS cuda
# Triton and torch.compile build code as they run.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# torch brings CUDA's libraries, and the node its driver. Blackwell needs cu130, and driver 580.
ARG CUDA=cu126
RUN pip install --index-url "https://download.pytorch.org/whl/$CUDA" "$(grep ^torch== constraints.txt)"
COPY . .
ARG EXTRAS=""
RUN pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 1000
WORKDIR /home/ray
CMD ["orchestra", "--help"]
