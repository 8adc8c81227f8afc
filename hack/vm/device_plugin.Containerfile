ARG BASE
FROM ${BASE}
RUN python3 -m venv /opt/plugin && /opt/plugin/bin/pip install --no-cache-dir grpcio
COPY device_plugin.py /
ENTRYPOINT ["/opt/plugin/bin/python", "/device_plugin.py"]
