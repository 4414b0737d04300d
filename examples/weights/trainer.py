"""Teaches a language model one sentence, and gives the weights of each step to whichever workers are there.

usage: trainer.py PORT [MODEL], after `pip install torch transformers`
"""

import asyncio
import itertools
import sys

import lesson
import sennit
import torch
import transformers

PATIENCE = 120  # Seconds for which one worker may hold the training up.


async def main(listen: str, name: str = lesson.MODEL) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(lesson.TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)

    def train() -> str:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return f"loss {loss.item():.2f}, weights {lesson.checksum(model.state_dict())}"

    with sennit.Endpoint(listen=listen, name="trainer") as endpoint:
        # The optimizer changes the tensors in place, so one handle serves for every step.
        region = endpoint.register(model.state_dict(), read_only=True)
        print(f"serving {region} on port {endpoint.port}", flush=True)

        async def publish(worker: sennit.Peer, step: int) -> None:
            """Returns once the worker reads no more."""
            try:
                worker.send(region.handle, tag=step)
                await asyncio.wait_for(worker.notification(tag=step), PATIENCE)
            except (sennit.PeerLostError, asyncio.TimeoutError) as error:
                print(f"going on without {worker.name}: {str(error) or 'it is too slow'}", flush=True)
                worker.close()

        for step in itertools.count(1):
            print(f"step {step}: {await asyncio.to_thread(train)}", flush=True)
            while not (workers := endpoint.peers):
                await endpoint.accept()
            await asyncio.gather(*(publish(worker, step) for worker in workers))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
