"""python async_client.py [URL]: several questions at once, which the server batches."""

import asyncio
import sys

from kobento import AsyncClient


async def main() -> None:
    async with AsyncClient(*sys.argv[1:]) as client:
        questions = [f"What is the capital of {country}?" for country in ("France", "Japan", "Peru")]
        for reply in await asyncio.gather(*(client.complete(q, temperature=0, max_tokens=16) for q in questions)):
            print(reply.text)


asyncio.run(main())
