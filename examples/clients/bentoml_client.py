"""python bentoml_client.py [URL]: BentoML's generated client, which needs nothing of Kobento's installed."""

import sys

import bentoml

with bentoml.SyncHTTPClient(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:3000") as client:
    for text in client.chat([{"role": "user", "content": "What is a bento?"}], max_tokens=32):
        print(text, end="", flush=True)
