#!/usr/bin/env bash
# ./dev lint [PART...]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

install_tools() {
  local stamp=$venv/installed-tools
  need_packages lint
  is_fresh "$stamp" scripts/lint_requirements.txt && return
  say "installing the linters into build/venv"
  pip_install --requirement scripts/lint_requirements.txt
  touch "$stamp"
}

# sources PATTERN...: the files that are in git or about to be.
sources() {
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    if [[ -f $file ]]; then echo "$file"; fi
  done
}

lint_format() { sources '*.h' '*.cc' '*.cuh' '*.cu' | xargs clang-format --dry-run --Werror; }

lint_python() {
  install_client test
  ruff check
  ruff format --check
  mypy
}

lint_shell() { sources dev .ci/run '*.sh' | xargs shellcheck; }

lint_proto() {
  buf lint proto
  buf breaking proto --against proto/baseline.binpb
}

lint_tidy() {
  build_strictly all # For the generated headers.
  # Some folders are compiled as one .cxx unit, which includes their sources.
  run-clang-tidy.py -p build -j "$CMAKE_BUILD_PARALLEL_LEVEL" -quiet \
    -clang-tidy-binary "$venv/bin/clang-tidy" '(?<!\.pb)\.(cc|cxx)$'
}

install_tools
PATH=$venv/bin:$PATH
run_parts lint "format python shell proto tidy" "$@"
