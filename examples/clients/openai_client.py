"""Streams a chat through OpenAI's client.

Usage: python openai_client.py [URL]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:3000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("KOBENTO_API_KEY", "none"))
messages = [{"role": "user", "content": "What is a bento?"}]
for chunk in client.chat.completions.create(model="default", messages=messages, max_tokens=32, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
