#!/usr/bin/env bash
# Runs the tests with every dependency at one end of its range in pyproject.toml, in a venv of its own.
#
# usage: tests/manual/ranges.sh lowest-direct|highest [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT

.venv/bin/python -m venv "$venv"
"$venv/bin/pip" install --quiet uv # pip has no way to ask for the oldest versions
"$venv/bin/uv" pip install --quiet --python "$venv" --resolution "$1" --editable '.[dev]'
"$venv/bin/uv" pip list --python "$venv" | grep -iE "^($(sed -n 's/==.*//p' constraints.txt | tr _ . | paste -sd'|')) "
"$venv/bin/pytest" --numprocesses 2 --dist loadfile "${@:2}"
