# The one image: the operator runs from it as a user with no rights, and the agent as root.
# The digest is that of the index of 3.13.16, which has amd64 and arm64.
ARG BASE=docker.io/library/python:3.13-slim@sha256:8296499feed1c18bd8064c279d45e2a1b4b6be586f8b9e16dcf2aaf843480d88
FROM ${BASE}

# kmod loads modules, and zstd reads compressed ones.
RUN command -v modprobe >/dev/null && command -v zstd >/dev/null || \
    (apt-get update && apt-get install -y --no-install-recommends kmod zstd && rm -rf /var/lib/apt/lists/*)

# Only wheels, since a source package would fetch build tools that the lock does not name.
COPY requirements.lock /src/
RUN python3 -m venv /opt/kmod && \
    /opt/kmod/bin/pip install --no-cache-dir --require-hashes --only-binary=:all: -r /src/requirements.lock

COPY pyproject.toml README.md /src/
COPY api /src/api
COPY controller /src/controller
RUN /opt/kmod/bin/pip install --no-cache-dir --no-index --no-build-isolation /src && \
    /opt/kmod/bin/pip uninstall --yes setuptools pip && rm -rf /src

ENV PATH=/opt/kmod/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65532:65532
ENTRYPOINT ["kmod-operator"]
