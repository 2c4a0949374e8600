#!/usr/bin/env bash
# Builds the CPU image with buildah, starts it with no network but its own loopback, and streams from a quantised base,
# two adapters on it, and a JuliaGPT.
# Run it as root, with Debian's buildah and iproute2. BASE_IMAGE names a Debian image with Python;
# without it, one is made with debootstrap, so that no image registry is needed.
set -euo pipefail
cd "$(dirname "$0")/../.."
bin=$PWD/.venv/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export BENTOML_HOME=$work/bentoml BENTOML_DO_NOT_TRACK=true BUILDAH_ISOLATION=chroot
export CONTAINERS_STORAGE_CONF=$work/storage.conf
printf '[storage]\ndriver="vfs"\nrunroot="%s/run"\ngraphroot="%s/graph"\n' "$work" "$work" >"$CONTAINERS_STORAGE_CONF"

if [ -z "${BASE_IMAGE:-}" ]; then
  BASE_IMAGE=localhost/python-base
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | sed -n 1p)
  debootstrap --variant=minbase --include=ca-certificates,python3,python3-venv bookworm "$work/root" "$mirror" >/dev/null
  base=$(buildah from scratch)
  buildah add -q "$base" "$work/root" /
  buildah run "$base" -- python3 -m venv /opt/python
  buildah copy -q "$base" /etc/ssl/certs/ca-certificates.crt /opt/ca.crt # the host's trust, in case it uses a mirror
  buildah config --env PATH=/opt/python/bin:/usr/sbin:/usr/bin:/sbin:/bin --env SSL_CERT_FILE=/opt/ca.crt \
    --env PIP_CERT=/opt/ca.crt "$base"
  buildah commit -q --rm "$base" "$BASE_IMAGE"
fi

"$bin/pip" download --quiet --no-deps --dest "$work" "$(grep '^torch==' constraints.txt)"
model=HuggingFaceTB/SmolLM2-135M-Instruct
"$bin/python" - "$model" "$work" <<'PYTHON'
import sys

from tests import adapters

for seed, name in enumerate(("legal", "sales")):
    adapters.save(f"{sys.argv[2]}/{name}", sys.argv[1], seed, target_modules=["q_proj", "v_proj"])
PYTHON
cat >"$work/models.yaml" <<YAML
models:
  - { name: base, source: $model, weights: int4 }
  - { name: legal, source: ./legal, weights: int4 }
  - { name: sales, source: ./sales, weights: int4 }
  - { name: julia, source: "$PWD/demo/best_model.jld2" }
YAML
"$bin/kobento" build --config "$work/models.yaml" --torch "$work"/torch-*.whl --base-image "$BASE_IMAGE"
"$bin/bentoml" containerize kobento:latest --backend buildah -t localhost/kobento:test
echo "Image size: $(buildah images --format '{{.Size}}' localhost/kobento:test)"

container=$(buildah from --pull-never localhost/kobento:test)
test "$(buildah run "$container" -- id -u)" != 0
weights=$(buildah run "$container" -- find /home/bentoml/bento/models -name '*.safetensors' -size +100M)
test "$(wc -w <<<"$weights")" = 1 # the base, which both adapters share
unshare --net "$bin/python" tests/manual/container_client.py "$container"
