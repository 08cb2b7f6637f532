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

packages=(kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose grpcurl)
if ! grep -qsx "${packages[*]}" conda/fetched && command -v micromamba >/dev/null; then
  echo "==> fetching ${packages[*]}" >&2
  rm -rf conda
  micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge "${packages[@]}" >&2
  echo "${packages[*]}" >conda/fetched
fi

echo "$PWD/usr/bin:$PWD/conda/bin"
