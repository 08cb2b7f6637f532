#!/usr/bin/env bash
# ./dev test [PART...]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

test_native() {
  build_strictly all
  # Verbose, so that each program's count of skipped tests shows.
  ctest --test-dir build --verbose --no-tests=error --parallel "$CMAKE_BUILD_PARALLEL_LEVEL"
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

# The distributions' sanitizers crash at start under the address randomization of newer kernels.
without_aslr() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

test_asan() {
  build_with_asan engine_tests
  without_aslr build/fuzz/bin/engine_tests --gtest_brief=1
}

test_tsan() {
  build_with_tsan engine_tests
  without_aslr build/tsan/bin/engine_tests --gtest_brief=1
}

# From fresh seeds, with a fixed random seed. An input that fails is saved in build/fuzz/.
test_fuzz() {
  build_with_asan fuzzers
  rm -rf build/fuzz/corpus
  build/fuzz/bin/fuzz_seeds build/fuzz/corpus
  local source name
  for source in tests/fuzz/*_fuzzer.cc; do
    name=$(basename "$source" .cc)
    say "$name"
    mkdir -p "build/fuzz/corpus/$name"
    without_aslr "build/fuzz/bin/$name" -seed=1 -max_total_time="${BALLAST_FUZZ_SECONDS:-20}" \
      -timeout=20 -close_fd_mask=2 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
      -artifact_prefix="build/fuzz/$name-" "build/fuzz/corpus/$name"
  done
}

run_parts test "native python deploy packages asan tsan fuzz" "$@"
