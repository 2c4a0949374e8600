"""Retrieves notes, reranks them and answers a question, with the three models of models.yaml.

Usage: python answer.py [URL]
"""

import sys

import numpy as np

from kobento import Client

NOTES = [
    "The shop is closed every Tuesday.",
    "The salmon bento costs 9 euros.",
    "Orders over 30 euros are delivered for free.",
    "The shop is next to the station.",
    "Every box can be returned for a deposit of 2 euros.",
]
question = "On which day is the shop closed?"

with Client(*sys.argv[1:]) as client:
    note_vectors = np.array(client.embed(NOTES))
    question_vector = client.embed(question, prompt_name="query")[0]
    similarities = note_vectors @ question_vector
    candidates = [NOTES[index] for index in np.argsort(-similarities)[:3]]
    (best,) = client.rerank(question, candidates, top_n=1)
    print("From the notes:", best.text)
    answer = client.complete(f"{best.text}\n\n{question}", temperature=0, max_tokens=24)
    print(answer.text.replace("\n", " "))
