# An image that programs for E2B expect: the account `user` with sudo, git, and Python with a Jupyter kernel.
#   docker build -t holdover-e2b - < docker/e2b.Dockerfile
ARG BASE=debian:stable-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl git procps python3-venv sudo \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --shell /bin/bash user \
    && echo 'user ALL=(ALL) NOPASSWD:SETENV: ALL' >/etc/sudoers.d/user \
    && echo 'Defaults env_keep += "http_proxy https_proxy no_proxy"' >>/etc/sudoers.d/user \
    && echo 'PATH=/opt/python/bin:$PATH' >/etc/profile.d/python.sh \
    && install -d -o user -g user /opt/python

# The environment is the user's own, so that `pip install` needs no sudo.
USER user
ENV PATH=/opt/python/bin:$PATH LANG=C.UTF-8
RUN python3 -m venv /opt/python && pip install --no-cache-dir ipykernel matplotlib pandas
