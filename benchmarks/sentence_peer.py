"""Runs sentence-transformers in a process of its own, as `python sentence_peer.py FOLDER BACKEND`.

Each line of its input is a JSON list of texts. It embeds them, and prints how many seconds that took.
"""

import json
import sys
import time

from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    model = SentenceTransformer(sys.argv[1], backend=sys.argv[2], device="cpu")
    for line in sys.stdin:
        texts = json.loads(line)
        start = time.perf_counter()
        model.encode(texts)
        print(time.perf_counter() - start, flush=True)
