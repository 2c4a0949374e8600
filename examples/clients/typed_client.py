"""Streams an answer through Kobento's own client, and then has one parsed into a pydantic model.

Usage: python typed_client.py [URL]
"""

import sys
from typing import Literal

from pydantic import BaseModel

from kobento import Client


class Review(BaseModel):
    mood: Literal["happy", "unhappy"]
    would_return: bool


with Client(*sys.argv[1:]) as client:
    for text in client.generate("What is a bento?", max_tokens=32):
        print(text, end="", flush=True)
    print()
    print(repr(client.parse(Review, "Rate this review: 'The best lunch I have had all year!'")))
