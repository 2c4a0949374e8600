"""Streams a chat through BentoML's generated client, which needs nothing of Kobento's installed.

Usage: python bentoml_client.py [URL]
"""

import sys

import bentoml

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:3000"
with bentoml.SyncHTTPClient(url) as client:
    for text in client.chat([{"role": "user", "content": "What is a bento?"}], max_tokens=32):
        print(text, end="", flush=True)
