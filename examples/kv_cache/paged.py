"""What both processes agree on: the shape of a paged KV cache, and a stand-in for the model."""

import math

import torch

LAYERS, PAGES, PAGE_TOKENS, HEADS, HEAD_SIZE = 4, 256, 16, 4, 64
SHAPE = (LAYERS, 2, PAGES, PAGE_TOKENS, HEADS, HEAD_SIZE)  # The 2 is keys and values.
DTYPE = torch.bfloat16
BLOCK_BYTES = math.prod(SHAPE[3:]) * DTYPE.itemsize
CACHE_BYTES = math.prod(SHAPE) * DTYPE.itemsize

ASK, READY = 1, 2  # Tags.


def offsets(pages: list[int]) -> torch.Tensor:
    """Where those pages start, in the keys and the values of every layer."""
    planes = torch.arange(LAYERS * 2) * PAGES
    return (planes[:, None] + torch.tensor(pages)).flatten() * BLOCK_BYTES


def keys_and_values(prompt: int, page_count: int) -> torch.Tensor:
    """What a model would compute. It depends on the prompt alone, so the receiver can check it."""
    generator = torch.Generator().manual_seed(prompt)
    return torch.randn((LAYERS, 2, page_count, *SHAPE[3:]), generator=generator).to(DTYPE)
