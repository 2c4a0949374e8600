"""python answer.py [URL]: retrieves, reranks and answers, with the three models of models.yaml."""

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
    similarities = np.array(client.embed(NOTES)) @ client.embed(question, prompt_name="query")[0]
    candidates = [NOTES[index] for index in np.argsort(-similarities)[:3]]
    (best,) = client.rerank(question, candidates, top_n=1)
    print("From the notes:", best.text)
    print(client.complete(f"{best.text}\n\n{question}", temperature=0, max_tokens=24).text.replace("\n", " "))
