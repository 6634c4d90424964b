# One image runs the API, a worker or the publisher of either site.
ARG BASE_IMAGE=python:3.14-slim-trixie
ARG NODE_IMAGE=node:26-trixie-slim

FROM ${NODE_IMAGE} AS node


FROM ${BASE_IMAGE} AS build
# Node.js 26 links against libatomic.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends libatomic1 \
    && python3 -m venv /opt/sfada
COPY --from=node /usr/local /opt/node
ENV PATH=/opt/sfada/bin:/opt/node/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./
# PyPI's build of PyTorch is the one with CUDA; compose.gpu.yml asks for it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --constraint constraints.txt --index-url "${TORCH_INDEX}" torch torchvision
COPY . .
# Such as [heal].
ARG EXTRAS=
# The package only warns when npm fails, and an image must not go out without its pages' libraries.
RUN pip install --constraint constraints.txt ".${EXTRAS}" \
    && pip check \
    && ls /opt/sfada/lib/python3*/site-packages/shared/web/static/vendor/*.js


FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin sfada \
    && install --directory --owner sfada --group sfada --mode 700 /data /data/outbox /data/downloads
COPY --from=build /opt/sfada /opt/sfada
ENV PATH=/opt/sfada/bin:$PATH SFADA_DATA=/data PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
# SFADA_PART says whether this container is the api, a worker or the publisher.
HEALTHCHECK --interval=30s --timeout=20s --start-period=120s CMD ["sfada", "healthcheck"]
ENTRYPOINT ["sfada"]
CMD ["--help"]
