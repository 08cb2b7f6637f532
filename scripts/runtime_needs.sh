#!/usr/bin/env bash
# Usage: runtime_needs.sh PROGRAM FOLDER
# Works out what PROGRAM needs in order to start. FOLDER/packages lists the distribution's packages
# that hold its libraries, and FOLDER/lib gets copies of those from the CUDA toolkit.
set -euo pipefail
program=$1 folder=$2
mkdir -p "$folder/lib"

ldd "$program" | awk '$2 == "=>" { print $1, $3 }' | while read -r library path; do
  if [[ $library == libcu* && $library != libcurl* ]]; then
    cp --dereference "$path" "$folder/lib/$library"
  else
    dpkg-query --search "*/lib/$(uname -m)-linux-gnu/$library" | cut -d: -f1
  fi
done | sort -u >"$folder/packages"
