# The one image: the operator runs from it as a user with no rights, and the agent as root.
ARG BASE=docker.io/library/python:3.13-slim
FROM ${BASE}

# kmod loads modules, and zstd reads compressed ones.
RUN command -v modprobe >/dev/null && command -v zstd >/dev/null || \
    (apt-get update && apt-get install -y --no-install-recommends kmod zstd && rm -rf /var/lib/apt/lists/*)

COPY pyproject.toml README.md /src/
COPY api /src/api
COPY controller /src/controller
RUN python3 -m venv /opt/kmod && /opt/kmod/bin/pip install --no-cache-dir /src && rm -rf /src

ENV PATH=/opt/kmod/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65532:65532
ENTRYPOINT ["kmod-operator"]
