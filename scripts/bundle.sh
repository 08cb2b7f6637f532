#!/usr/bin/env bash
# ./dev bundle: an archive that runs wherever it is unpacked.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

name=ballast-$(<VERSION)-linux-$(uname -m)
bundle=build/bundle/$name

# What must match the target's own loader or driver, and cuBLAS, which is ten times the rest.
readonly kept_out='^(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|cuda|nvidia.*|cublas|cublasLt))\.so'

add_programs() {
  local staging=build/bundle/installed
  cmake --install build --prefix "$staging" --strip >/dev/null
  cmake --install build --prefix "$staging" --strip --component tests >/dev/null
  mv "$staging/bin" "$bundle/bin"
}

add_libraries() {
  mkdir "$bundle/lib"
  for program in "$bundle"/bin/*; do ldd "build/bin/${program##*/}"; done |
    awk '$2 == "=>" { print $1, $3 }' | sort -u | while read -r library path; do
    [[ $library =~ $kept_out ]] || cp --dereference "$path" "$bundle/lib/$library"
  done
  # shellcheck disable=SC2016 # The loader expands $ORIGIN.
  patchelf --set-rpath '$ORIGIN/../lib:/usr/local/cuda/lib64' "$bundle"/{bin,lib}/*
}

add_python() {
  mkdir "$bundle/python"
  cp -r clients/python/ballast "$bundle/python"
  cp -r --parents tests/python bench/serving docs examples proto/ballast/v1 \
    pyproject.toml LICENSE VERSION "$bundle"
  find "$bundle" -name __pycache__ -prune -exec rm -r {} +
  install scripts/bundled/ballast.sh "$bundle/bin/ballast"
  install scripts/bundled/run_tests.sh "$bundle/run_tests"
}

need_packages build test bundle
configure build -DBALLAST_TESTS=ON
compile build all
install_client ""

rm -rf build/bundle
mkdir -p "$bundle" dist
add_programs
add_libraries
add_python
# The programs hold the same kernels, which a dictionary this large stores once.
tar -C build/bundle -c "$name" | xz -T1 --lzma2=preset=3,dict=128MiB >"dist/$name.tar.xz"
say "wrote dist/$name.tar.xz ($(du -h "dist/$name.tar.xz" | cut -f1))"
