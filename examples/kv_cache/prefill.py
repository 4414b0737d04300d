"""Computes each prompt's KV cache, and keeps its pages until the decode process has read them.

usage: prefill.py PORT
"""

import asyncio
import itertools
import json
import random
import sys

import paged
import sennit


async def serve(endpoint: sennit.Endpoint) -> None:
    region = endpoint.allocate(paged.CACHE_BYTES)
    cache = region.tensor(paged.DTYPE, paged.SHAPE)
    free = random.sample(range(paged.PAGES), paged.PAGES)
    tickets = itertools.count()
    lent: dict[sennit.Peer, dict[int, list[int]]] = {}

    async def prefill(peer: sennit.Peer, prompt: int, page_count: int) -> None:
        while len(free) < page_count:
            await asyncio.sleep(0.01)
        pages = [free.pop() for _ in range(page_count)]
        cache[:, :, pages] = paged.keys_and_values(prompt, page_count)
        ticket = next(tickets)
        lent.setdefault(peer, {})[ticket] = pages
        ready = {"prompt": prompt, "ticket": ticket, "handle": region.handle.hex(), "pages": pages}
        try:
            await peer.send(json.dumps(ready).encode(), paged.READY)
            # One comes as each read ends, in any order. So free the pages that it names, and not this task's.
            got = await peer.notification()
            free.extend(lent.get(peer, {}).pop(int(got.data), []))
        except sennit.PeerLostError as error:
            print(f"a prompt was not fetched: {error}", flush=True)
            free.extend(itertools.chain(*lent.pop(peer, {}).values()))
        if not lent.get(peer):
            lent.pop(peer, None)

    print(f"listening on port {endpoint.port}", flush=True)
    running = set()
    while True:
        try:
            got = await endpoint.recv(tag=paged.ASK)
        except (sennit.PeerLostError, sennit.CancelledError):  # Its sender died, or gave the message up.
            if endpoint.closed:
                raise
            continue
        task = asyncio.create_task(prefill(got.source, **json.loads(got.data)))
        running.add(task)
        task.add_done_callback(running.discard)


if __name__ == "__main__":
    with sennit.Endpoint(listen=sys.argv[1]) as listening:
        asyncio.run(serve(listening))
