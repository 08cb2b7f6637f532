#!/usr/bin/env bash
# Usage: run_tests [PYTEST_ARGUMENT...]
# Runs every test in this bundle. With BALLAST_REQUIRE_GPU=1, a missing GPU is a failure.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit
export BALLASTD=$PWD/bin/ballastd PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}

failed=()
for program in bin/*_tests; do
  echo "==> $program"
  "$program" --gtest_brief=1 || failed+=("$program")
done
echo "==> tests/python"
"${PYTHON:-python3}" -m pytest -q -p no:cacheprovider "$@" || failed+=(tests/python)

if ((${#failed[@]} > 0)); then
  echo "==> FAILED: ${failed[*]}"
  exit 1
fi
echo "==> passed"
