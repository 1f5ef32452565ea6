# One image serves the service and the agent. NVIDIA's runtime gives the agent the driver's libraries.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY deploy/chart deploy/chart
COPY gresgate gresgate
RUN python -m venv /opt/gresgate && /opt/gresgate/bin/pip install --no-cache-dir '.[gke]'

FROM ${BASE}
COPY --from=build /opt/gresgate /opt/gresgate
ENV PATH=/opt/gresgate/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gresgate"]
