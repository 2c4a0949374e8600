"""Asks several questions at once, which the server batches.

Usage: python async_client.py [URL]
"""

import asyncio
import sys

from kobento import AsyncClient


async def main() -> None:
    async with AsyncClient(*sys.argv[1:]) as client:
        questions = [f"What is the capital of {country}?" for country in ("France", "Japan", "Peru")]
        requests = [client.complete(question, temperature=0, max_tokens=16) for question in questions]
        for reply in await asyncio.gather(*requests):
            print(reply.text)


asyncio.run(main())
