#!/bin/sh
# Installs torchft in a venv of its own, since it needs a newer OpenTelemetry than Ray's.
set -eu
venv="$(cd "$(dirname "$0")/.." && pwd)/.tools/torchft"
[ -e "$venv/ready" ] && exit 0
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet torch==2.13.0
"$venv/bin/pip" install --quiet torchft==0.2.0 numpy \
    opentelemetry-api==1.39.1 opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
touch "$venv/ready"
