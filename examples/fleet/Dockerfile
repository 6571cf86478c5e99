# An actor. The hub's URL is mounted when it runs, so it is in no layer and no `docker inspect`.
#
#     docker build -f examples/fleet/Dockerfile -t sparrow-actor .
#     docker run --gpus all --shm-size 1g -v "$PWD/actor.url:/run/sparrow/actor.url:ro" sparrow-actor

# Any Debian or Ubuntu image whose python3 has the engine will do.
ARG BASE=vllm/vllm-openai:v0.35.0
FROM ${BASE}

RUN apt-get update \
    && apt-get install -y --no-install-recommends tini gcc libc6-dev pkg-config libssl-dev \
        libzstd-dev libxxhash-dev libjansson-dev libcurl4-openssl-dev libsqlite3-dev libexpat1-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 -m pip install --no-cache-dir /src

HEALTHCHECK --start-period=2m CMD ["python3", "-c", \
    "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:7401/healthz')"]
# tini passes SIGTERM on, and reaps the workers of an engine that has died.
ENTRYPOINT ["tini", "--", "sparrow", "actor", "--hub=@/run/sparrow/actor.url", \
    "--wait-for-hub=3600", "--health=0.0.0.0:7401", "--engine=vllm", "--region=auto"]
CMD []
