"""Computes each prompt's KV cache, and keeps its pages until the decode process has read them.

usage: prefill.py PORT
"""

import asyncio
import json
import random
import sys

import paged
import sennit


async def serve(endpoint: sennit.Endpoint) -> None:
    region = endpoint.allocate(paged.CACHE_BYTES)
    cache = region.tensor(paged.DTYPE, paged.SHAPE)
    free = random.sample(range(paged.PAGES), paged.PAGES)

    async def prefill(peer: sennit.Peer, prompt: int, page_count: int) -> None:
        while len(free) < page_count:
            await asyncio.sleep(0.01)
        pages = [free.pop() for _ in range(page_count)]
        try:
            cache[:, :, pages] = paged.keys_and_values(prompt, page_count)
            await peer.send(json.dumps({"handle": region.handle.hex(), "pages": pages}).encode(), paged.READY)
            await peer.notification()  # It comes once the read has ended.
        except sennit.PeerLostError as error:
            print(f"prompt {prompt} was not fetched: {error}", flush=True)
        finally:
            free.extend(pages)

    print(f"listening on port {endpoint.port}", flush=True)
    running = set()
    while True:
        try:
            got = await endpoint.recv(tag=paged.ASK)
        except sennit.PeerLostError:  # A sender died in the middle of its message.
            continue
        task = asyncio.create_task(prefill(got.source, **json.loads(got.data)))
        running.add(task)
        task.add_done_callback(running.discard)


if __name__ == "__main__":
    with sennit.Endpoint(listen=sys.argv[1]) as listening:
        asyncio.run(serve(listening))
