# shellcheck shell=bash
# The steps that ./dev's commands share. Each is quick when there is nothing to do, and reports on
# standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build/venv
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

say() { echo "==> $*" >&2; }

need_packages() { "$root/scripts/install_packages.sh" "$@"; }

# configure FOLDER [OPTION...]: an option that is not named keeps its value.
configure() {
  local folder=$root/$1 generator=() options
  shift
  [[ -f $folder/CMakeCache.txt ]] || generator=(-G Ninja)
  read -ra options <<<"${CMAKE_ARGS:-}"
  cmake -S "$root" -B "$folder" "${generator[@]}" "${options[@]}" "$@" >&2
}

# compile FOLDER TARGET...
compile() { cmake --build "$root/$1" --target "${@:2}" >&2; }

# build TARGET...
build() {
  need_packages build
  configure build
  compile build "$@"
}

# The same with the tests, and warnings as errors. Those options stay set, so that going back and
# forth between commands rebuilds nothing; but a warning that fails this must not fail the demo.
build_strictly() {
  need_packages build test
  configure build -DBALLAST_TESTS=ON -DBALLAST_WERROR=ON
  compile build "$@" && return
  configure build -DBALLAST_WERROR=OFF 2>/dev/null
  return 1
}

# build_with_asan TARGET...: in build/fuzz, so that the tests and the fuzzers share one engine.
build_with_asan() {
  need_packages build test fuzz
  configure build/fuzz -DCMAKE_CXX_COMPILER=clang++ -DBALLAST_FUZZ=ON -DBALLAST_TESTS=ON \
    -DBALLAST_CUDA=OFF -DBALLAST_SANITIZE=address,undefined
  compile build/fuzz "$@"
}

# build_with_tsan TARGET...
build_with_tsan() {
  need_packages build test
  configure build/tsan -DBALLAST_TESTS=ON -DBALLAST_CUDA=OFF -DBALLAST_SANITIZE=thread
  compile build/tsan "$@"
}

# is_fresh STAMP PATH...: whether nothing under the paths has changed since the stamp was made.
is_fresh() { [[ -f $1 && -z $(find "${@:2}" -newer "$1" -print -quit) ]]; }

pip_install() {
  need_packages python
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
}

# install_client [EXTRA]: editable. Installing is also what generates the client's stubs.
install_client() {
  local client=$root/clients/python extra=${1:-}
  local stamp=$venv/installed-client$extra
  local inputs=("$root"/{proto,VERSION} "$client"/{pyproject.toml,hatch_build.py})
  [[ -f $client/ballast/_version.py ]] && is_fresh "$stamp" "${inputs[@]}" && return
  say "installing the Python client into build/venv"
  pip_install --editable "$client${extra:+[$extra]}"
  touch "$stamp"
}

# run_parts PREFIX "PART..." [CHOSEN...]: calls PREFIX_PART for the chosen parts, or else for all.
# A part stops at its first failure, but the other parts still run.
run_parts() {
  local prefix=$1 all=$2 parts=("${@:3}") part start status failed=()
  ((${#parts[@]} > 0)) || read -ra parts <<<"$all"
  for part in "${parts[@]}"; do
    [[ " $all " == *" $part "* ]] || { say "'$part' is not one of: $all" && return 2; }
  done
  for part in "${parts[@]}"; do
    say "$prefix $part"
    start=$SECONDS
    set +e # Not `||`, which would turn off -e inside the part too.
    (set -e && "${prefix}_$part")
    status=$?
    set -e
    ((status == 0)) || failed+=("$part")
    say "$prefix $part took $((SECONDS - start)) s"
  done
  ((${#failed[@]} == 0)) || { say "$prefix FAILED: ${failed[*]}" && return 1; }
  say "$prefix passed: ${parts[*]}"
}
