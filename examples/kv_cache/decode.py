"""Fetches the KV cache of one prompt after another, and carries on when the prefill process restarts.

usage: decode.py HOST:PORT, with a prompt's number on each line of standard input
"""

import json
import random
import sys

import paged
import sennit
import torch


def fetch(
    peer: sennit.Peer, remotes: dict[str, sennit.Remote], cache: sennit.Region, prompt: int, pages: list[int]
) -> None:
    peer.send(json.dumps({"prompt": prompt, "page_count": len(pages)}).encode(), paged.ASK).wait()
    ready = json.loads(peer.recv(tag=paged.READY).wait().data)
    if ready["handle"] not in remotes:
        remotes[ready["handle"]] = peer.attach(bytes.fromhex(ready["handle"]))
    remotes[ready["handle"]].read(
        cache,
        local_offsets=paged.offsets(pages),
        remote_offsets=paged.offsets(ready["pages"]),
        sizes=paged.BLOCK_BYTES,
        notify=str(ready["ticket"]).encode(),
    ).wait()


def main(address: str) -> None:
    cache = torch.zeros(paged.SHAPE, dtype=paged.DTYPE)
    with sennit.Endpoint() as endpoint:
        region = endpoint.register(cache)
        peer = None
        remotes: dict[str, sennit.Remote] = {}
        for prompt in map(int, sys.stdin):
            pages = random.sample(range(paged.PAGES), 1 + prompt * 37 % 64)
            while True:
                try:
                    peer = peer or endpoint.connect(address)
                    fetch(peer, remotes, region, prompt, pages)
                    break
                except (sennit.PeerLostError, sennit.UnreachableError) as error:
                    # A restarted process is a new peer, with new regions.
                    print(f"trying again: {error}", flush=True)
                    peer = None
                    remotes.clear()
            if not torch.equal(cache[:, :, pages], paged.keys_and_values(prompt, len(pages))):
                sys.exit(f"prompt {prompt}: the cache is wrong")
            print(f"prompt {prompt}: {len(pages)} pages over {peer.path.link}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
