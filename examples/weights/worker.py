"""Writes with the trainer's newest weights. Either process may be killed and started again at any time.

usage: worker.py HOST:PORT [MODEL]
"""

import asyncio
import os
import sys

import lesson
import sennit
import torch
import transformers


async def main(address: str, name: str = lesson.MODEL) -> None:
    # Its own weights are random: all that it knows comes from the trainer.
    config = transformers.AutoConfig.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(lesson.PROMPT, return_tensors="pt")

    def write() -> str:
        text = tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
        return f"weights {lesson.checksum(model.state_dict())}, {text!r}"

    async def follow(trainer: sennit.Peer) -> None:
        while True:
            offer = await trainer.recv()
            step, remote = offer.tag, trainer.attach(offer.data)
            read = await remote.read(model.state_dict(), notify=b"", notify_tag=step)
            speed = f"{read.size / 1e6:.0f} MB in {read.duration * 1e3:.0f} ms over {trainer.path.link}"
            print(f"step {step}: {await asyncio.to_thread(write)} ({speed})", flush=True)

    with sennit.Endpoint(name=f"worker-{os.getpid()}") as endpoint:
        while True:
            try:
                await follow(await endpoint.connect_async(address))
            except (sennit.PeerLostError, sennit.UnreachableError, sennit.RegionError) as error:
                # The weights may now be of two steps, so nothing is written until a read has succeeded.
                print(f"trying again: {error}", flush=True)
                await asyncio.sleep(0.5)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
