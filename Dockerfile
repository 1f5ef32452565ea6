# One image serves the service and the agent. NVIDIA's runtime gives the agent the driver's libraries.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN python -m venv /opt/build && /opt/build/bin/pip install --no-cache-dir 'hatchling>=1.25,<2'
WORKDIR /source
COPY . .
RUN /opt/build/bin/hatchling build --target wheel \
  && python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["gke"], sep="\n")' > requirements.txt

FROM ${BASE}
# The dependencies have a layer of their own, which a change to the source leaves alone.
COPY --from=build /source/requirements.txt /opt/
RUN python -m venv /opt/gresgate && /opt/gresgate/bin/pip install --no-cache-dir -r /opt/requirements.txt
COPY --from=build /source/dist /opt/dist
# The import fails the build, and not the pods, if the base lacks a library.
RUN /opt/gresgate/bin/pip install --no-cache-dir --no-deps /opt/dist/*.whl \
  && /opt/gresgate/bin/python -c 'import gresgate.agent.main, gresgate.service'
ENV PATH=/opt/gresgate/bin:/usr/local/bin:/usr/bin:/bin
USER 65532:65532
ENTRYPOINT ["gresgate"]
