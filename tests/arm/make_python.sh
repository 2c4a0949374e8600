#!/usr/bin/env bash
# Makes FOLDER/python: a 64-bit Arm Python that runs under qemu, with the packages that the fused runner needs.
# It takes Debian's packages, and unpacks them in FOLDER. So it needs no root, and installs nothing on this machine.
#
# usage: tests/arm/make_python.sh FOLDER PYTHON_WITH_PIP
set -euo pipefail
pip_python=$(realpath --no-symlinks "$2")
constraints=$(realpath "$(dirname "$0")/../../constraints.txt")
mkdir -p "$1"
cd "$1"

# usage: unpack ARCHITECTURE STATUS PACKAGE...    It leaves out the packages that dpkg's STATUS file lists as installed.
unpack() {
  local work=$PWD/apt-$1
  mkdir -p "$work"/{lists,archives}/partial "$1"
  local apt=(apt-get -qq -oAPT::Architecture="$1" -oAPT::Architectures="$1" -oDir::State::status="$2"
    -oDir::State::Lists="$work/lists" -oDir::Cache="$work" -oDebug::NoLocking=1 -oAPT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --reinstall --no-install-recommends --yes "${@:3}"
  for package in "$work"/archives/*.deb; do dpkg --extract "$package" "$1"; done
  rm -r "$work"
}

host=$(dpkg --print-architecture)
unpack "$host" /var/lib/dpkg/status qemu-user
unpack arm64 /dev/null python3 libstdc++6
"$pip_python" -m pip install --quiet --upgrade --no-compile --target site --only-binary=:all: --constraint "$constraints" \
  --python-version "$(readlink arm64/usr/bin/python3 | sed s/python//)" \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
  filelock gguf llvmlite numba numpy psutil tokenizers xxhash

cat >python <<END
#!/bin/sh
export LD_LIBRARY_PATH="$(echo "$PWD/$host"/usr/lib/*-linux-gnu)" PYTHONHOME="$PWD/arm64/usr" PYTHONPATH="$PWD/site"
exec "$PWD/$host/usr/bin/qemu-aarch64" -L "$PWD/arm64" "$PWD/arm64/usr/bin/python3" "\$@"
END
chmod +x python
