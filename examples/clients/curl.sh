#!/bin/sh
# Streams an answer from /generate, and then asks the OpenAI route.
# Usage: sh curl.sh [URL]
set -e
url=${1:-http://127.0.0.1:3000}

curl --fail -sN "$url/generate" -H 'Content-Type: application/json' \
  -d '{"prompt": "What is a bento?", "max_tokens": 32}'
echo
curl --fail -s "$url/v1/chat/completions" -H 'Content-Type: application/json' \
  -d '{"messages": [{"role": "user", "content": "What is a bento?"}], "max_tokens": 32}'
