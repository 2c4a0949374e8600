#!/usr/bin/env bash
# Checks that all that `make install` takes has wheels for Linux on Arm and for Apple's CPUs.
#
# usage: tests/arm/wheels.sh PYTHON_WITH_PIP
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$1" -m pip install --quiet --target "$folder" uv # pip would take the markers of this machine
for platform in aarch64-manylinux_2_31 aarch64-apple-darwin; do
  MACOSX_DEPLOYMENT_TARGET=14.0 "$folder/bin/uv" pip compile --quiet --no-cache constraints.txt --only-binary :all: \
    --python "$1" --python-platform "$platform" --output-file "$folder/$platform.txt"
  echo "$platform: $(grep --count == "$folder/$platform.txt") packages, all with wheels"
done
