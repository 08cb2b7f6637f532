#!/usr/bin/env bash
# Usage: deploy_tools.sh FOLDER
# Fetches the programs that the deployment's tests run, and prints the folders to put on PATH.
set -euo pipefail
mkdir -p "$1"
cd "$1"

# Unpacked rather than installed, which would start a Prometheus service on this machine.
if [[ ! -x usr/bin/promtool ]] && command -v apt-get >/dev/null; then
  echo "==> fetching prometheus" >&2
  apt-get -qq update >&2 || true # Takes root, and is needed only where it has never been done.
  for package in prometheus promtool; do # Debian 12 has both in the first.
    [[ -x usr/bin/$package ]] && continue
    apt-get -qq download "$package" >&2
    dpkg-deb --extract "$package"_*.deb .
  done
fi

if [[ ! -x conda/bin/helm ]] && command -v micromamba >/dev/null; then
  echo "==> fetching Helm, Kubernetes and etcd" >&2
  micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge \
    kubernetes-helm kubernetes-server kubernetes-client etcd >&2
fi

echo "$PWD/usr/bin:$PWD/conda/bin"
