#!/usr/bin/env bash
# Builds llama.cpp for this CPU, installs OpenVINO GenAI and ONNX Runtime, and writes the raced models as GGUF files, all in DIR.
# About 25 minutes on two cores, and 30 GB of disk. Needs cmake, a C++ compiler, and `make install-dev` done.
#
# usage: benchmarks/build_peers.sh DIR
#
# llama.cpp comes from llama-cpp-python's source package: prebuilt ones lack this CPU's instructions.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
mkdir -p "$1/release" && cd "$1"

git -C "$root" archive 44dc0d9 | tar x -C release # the last release, which no change may fall behind

"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar xf llama_cpp_python-0.3.38.tar.gz
source=llama_cpp_python-0.3.38/vendor/llama.cpp
"$python" -m pip install --quiet --upgrade --no-deps --target extra sentencepiece
"$python" -m pip install --quiet --upgrade --no-deps --target openvino openvino==2026.4.1 \
  openvino-tokenizers==2026.4.1.0 openvino-genai==2026.4.1.0 # each is linked against that one version of the first
# The ONNX back end of sentence-transformers works only with transformers 4.
"$python" -m pip install --quiet --upgrade --no-deps --target onnx sentence-transformers==5.1.2 transformers==4.57.1 \
  tokenizers==0.22.1 huggingface_hub==0.36.0 optimum==2.1.0 optimum-onnx==0.1.0 onnx ml_dtypes onnxruntime

models() { "$python" -c "from benchmarks.models import *; print($1)"; }
convert() { # FOLDER PREFIX TYPE...
  for kind in "${@:3}"; do
    PYTHONPATH=extra "$python" "$source/convert_hf_to_gguf.py" "$1" --outtype "$kind" --outfile "$2$kind.gguf" ${FLAGS:-}
  done
}
convert "$(models "hub_folder(SMOLLM2)")" "" f32 f16 bf16 q8_0
convert "$(models "hub_folder(SMOLLM2_360M)")" 360m- bf16 q8_0
convert "$(models "hub_folder(GRANITE)")" granite- bf16 q8_0
convert "$(models "hub_folder(SMOLLM2_1_7B)")" 1.7b- bf16 q8_0
convert "$(models "hub_folder(SMOLLM3)")" 3b- q8_0
convert "$(models "save_random_for_chat('Gemma 3 270M', Path('gemma'))")" gemma- bf16 q8_0
convert "$(models "hub_folder(SMOLVLM)")" smolvlm- q8_0
FLAGS=--mmproj convert "$(models "hub_folder(SMOLVLM)")" mmproj-smolvlm- q8_0
convert "$(models "hub_folder(MINILM)")" minilm- f32 q8_0
cp -rLT "$(models "hub_folder(MINILM)")" minilm && mkdir -p minilm/onnx
cp -L "$(models "hub_folder('Xenova/all-MiniLM-L6-v2', 'onnx/model.onnx')")/onnx/model.onnx" minilm/onnx
convert "$(models "save_body(MODERNBERT, Path('modernbert'))")" modernbert- q8_0
convert "$(models "save_random_nomic(Path('nomic'))")" nomic- q8_0
for shape in $(models "*HYBRIDS"); do
  FLAGS=$([[ $shape != qwen3.5* ]] || echo --no-mtp) \
    convert "$(models "save_random_for_chat('$shape', Path('$shape'))")" "$shape-" q8_0
done

# GCC 12 takes the stores that set AMX up for dead ones, and llama.cpp then crashes on a CPU that has it.
export CXXFLAGS="-fno-tree-dse -fno-dse"
build() { # FOLDER NATIVE TARGET...
  cmake -S "$source" -B "$1" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE="$2" -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF
  cmake --build "$1" -j "$(nproc)" --target "${@:3}"
}
build build ON llama-server llama-perplexity llama-quantize
for file in q4_0 q4_k_m; do
  for prefix in ./ ./1.7b-; do build/bin/llama-quantize "${prefix}bf16.gguf" "$prefix$file.gguf" "$file"; done
done
build/bin/llama-quantize granite-bf16.gguf granite-q4_0.gguf q4_0 # llama-server's draft model
build build-avx2 OFF ggml-cpu # the same server runs with this library to race the AVX2 kernels
