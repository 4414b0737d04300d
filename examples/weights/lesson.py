"""What the trainer and its workers agree on."""

import zlib

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Sennit is"
TEXT = PROMPT + " a cord that is plaited from many strands."


def checksum(weights: dict[str, torch.Tensor]) -> str:
    """Only so that the two ends' output can be compared."""
    total = 0
    for tensor in weights.values():
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy(), total)
    return f"{total:08x}"
