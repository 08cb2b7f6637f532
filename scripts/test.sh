#!/usr/bin/env bash
# ./dev test [PART...]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

test_native() {
  build_strictly all
  # Verbose, so that each program's count of skipped tests shows.
  ctest --test-dir build --verbose --no-tests=error
}

test_python() {
  build_strictly ballastd ballastd_with_faults
  install_client test
  "$venv/bin/python" -m pytest -q --ignore tests/python/deploy --ignore tests/python/test_package.py
}

test_deploy() {
  build_strictly ballastd
  install_client test
  PATH=$(scripts/deploy_tools.sh build/deploy-tools):$PATH
  "$venv/bin/python" -m pytest -q tests/python/deploy
}

test_packages() {
  build_strictly all
  install_client test
  BALLAST_TEST_PACKAGES=1 "$venv/bin/python" -m pytest -q tests/python/test_package.py
}

# run_sanitized FOLDER SANITIZERS
run_sanitized() {
  need_packages build test
  configure "$1" -DBALLAST_TESTS=ON -DBALLAST_CUDA=OFF -DBALLAST_SANITIZE="$2"
  compile "$1" engine_tests
  without_aslr "$1/bin/engine_tests" --gtest_brief=1
}

# The distributions' sanitizers crash at start under the address randomization of newer kernels.
without_aslr() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

test_asan() { run_sanitized build/asan address,undefined; }

test_tsan() { run_sanitized build/tsan thread; }

run_parts test "native python deploy packages asan tsan" "$@"
