#!/usr/bin/env bash
# The `ballast` command of a bundle.
bundle=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/..
PYTHONPATH=$bundle/python${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m ballast "$@"
