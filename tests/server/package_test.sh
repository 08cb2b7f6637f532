#!/usr/bin/env bash
# Usage: package_test.sh BUILD_FOLDER
# Makes the .deb and unpacks it, builds the C++ example against it, and runs that on its server.
set -euo pipefail
build=$1
example=$(dirname "${BASH_SOURCE[0]}")/../../examples/cpp
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$work"' EXIT

cpack --config "$build/CPackConfig.cmake" -B "$work" >/dev/null
dpkg-deb --field "$work"/ballast_*.deb Depends | grep 'libgrpc++'
dpkg-deb --extract "$work"/ballast_*.deb "$work/root"
[[ ! -e $work/root/usr/bin/ballastd_with_faults ]]

cmake -S "$example" -B "$work/example" -DCMAKE_PREFIX_PATH="$work/root/usr" >/dev/null
cmake --build "$work/example" >/dev/null
"$work/root/usr/bin/ballastd" --devices=cpu --listen="unix:$work/socket" --metrics_listen= &
while [[ ! -S $work/socket ]] && kill -0 $!; do sleep 0.1; done
[[ $("$work/example/linear" "unix:$work/socket") == "321 654" ]]
