# From the repository's root: docker build -f docker/Dockerfile -t sparknorm .
FROM python:3.11-slim-bookworm

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libnss-wrapper openjdk-17-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 185 --create-home spark \
    && install -d -o spark -g root -m 775 /work /work/output

WORKDIR /opt/sparknorm
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY sparknorm sparknorm
RUN pip install --no-cache-dir --constraint constraints.txt '.[plot]' && rm -rf build
COPY docker/entrypoint.sh ./
# With spark.decommission.enabled, Kubernetes runs this path before it stops an executor's pod.
RUN printf '#!/bin/sh\nexec /opt/sparknorm/entrypoint.sh decommission\n' > /opt/decom.sh \
    && chmod 755 /opt/decom.sh

WORKDIR /work
COPY jobs jobs
COPY conf conf
COPY sparknorm/data/digits.csv sparknorm/data/digits.csv

# Kernels are compiled for the processor that runs them, so they are cached at run time.
ENV NUMBA_CACHE_DIR=/tmp/numba
USER 185
ENTRYPOINT ["tini", "-s", "--", "/opt/sparknorm/entrypoint.sh"]
CMD ["sparknorm", "demo"]
