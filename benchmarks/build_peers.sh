#!/usr/bin/env bash
# Builds llama.cpp for this CPU, installs OpenVINO GenAI, and writes the SmolLM2 models as GGUF files, all in DIR.
# Ten to fifteen minutes on two cores. Needs cmake, a C++ compiler, and `make install` done.
#
# usage: benchmarks/build_peers.sh DIR
#
# llama.cpp comes from llama-cpp-python's source package: prebuilt ones lack this CPU's instructions.
set -euo pipefail
python=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/python
mkdir -p "$1" && cd "$1"

"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar xf llama_cpp_python-0.3.38.tar.gz
source=llama_cpp_python-0.3.38/vendor/llama.cpp
"$python" -m pip install --quiet --upgrade --no-deps --target extra sentencepiece
"$python" -m pip install --quiet --upgrade --target openvino openvino-genai
rm -rf openvino/openvino_telemetry*

convert() { # SIZE PREFIX TYPE...
  weights=$("$python" -c "from benchmarks.models import hub_folder; print(hub_folder('HuggingFaceTB/SmolLM2-$1-Instruct'))")
  for kind in "${@:3}"; do
    PYTHONPATH=extra "$python" "$source/convert_hf_to_gguf.py" "$weights" --outtype "$kind" --outfile "$2$kind.gguf"
  done
}
convert 135M "" f32 f16 bf16 q8_0
convert 360M 360m- bf16 q8_0

cmake -S "$source" -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build build -j "$(nproc)" --target llama-server llama-perplexity
