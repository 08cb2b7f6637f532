#!/usr/bin/env bash
# Usage: install_packages.sh GROUP...
# Installs the packages of those groups in packages.txt that are missing.
set -euo pipefail
list=$(dirname "${BASH_SOURCE[0]}")/../packages.txt

wanted=()
for group in "$@"; do
  grep -q "^$group:" "$list" || { echo "packages.txt has no group '$group'" >&2 && exit 2; }
  read -ra wanted <<<"${wanted[*]} $(sed -n "s/^$group://p" "$list" | xargs)"
done

if ! command -v apt-get >/dev/null; then
  echo "==> this system has no apt; it needs its equivalents of: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  states=$(dpkg-query --show --showformat='${db:Status-Abbrev}' "$package" 2>/dev/null || true)
  [[ $states == *[ih]i* ]] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

echo "==> installing ${missing[*]}" >&2
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
if ((EUID != 0)); then
  command -v sudo >/dev/null || { echo "that takes root, and there is no sudo" >&2 && exit 1; }
  apt=(sudo "${apt[@]}")
fi
"${apt[@]}" update >&2 || echo "==> some package lists could not be updated" >&2
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >&2
