"""A vLLM plug-in with plain PyTorch in place of the CPU kernels that its wheel on PyPI lacks.

They cover greedy sampling with no draft tokens. The scheduler, the cache and the connector stay vLLM's own.
"""

from unittest import mock

import torch


def requests(rows, starts):
    """Each scheduled request's place in the batch, its row of the state, and the range of its tokens."""
    for place, row in enumerate(rows.tolist()):
        yield place, row, int(starts[place]), int(starts[place + 1])


class Kernels:
    """The caches are indexed by block, head, position in the block, and channel."""

    def cpu_attn_get_scheduler_metadata(*_, **__):
        return None

    def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
        used = (slots >= 0).nonzero().flatten()
        size = key_cache.shape[2]
        for cache, new in ((key_cache, key), (value_cache, value)):
            cache[slots[used] // size, :, slots[used] % size] = new[used]

    def cpu_attention_with_kv_cache(
        *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
    ):
        for place, length, start, end in requests(seq_lens, query_start_loc):
            blocks = block_table[place, : -(-length // key_cache.shape[2])].long()
            keys, values = (
                cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
            )
            visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
            ).transpose(0, 1)

    def gather_block_table_cpu(table, output, rows, counts, padded):
        output[len(rows) : padded] = 0
        for place, row in enumerate(rows.tolist()):
            output[place, : counts[row]] = table[row, : counts[row]]

    def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, enabled, padding):
        slots.fill_(padding)
        for _, row, start, end in requests(rows, starts) if enabled else ():
            slots[start:end] = table[row, positions[start:end] // size] * size + positions[start:end] % size

    def prepare_prefill_inputs_cpu(inputs, _next, rows, starts, tokens, prompt_lengths, computed):
        for _, row, start, end in requests(rows, starts):
            if computed[row] < prompt_lengths[row]:
                inputs[start:end] = tokens[row, computed[row] : computed[row] + end - start]

    def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
        lengths.zero_()
        for place, row, start, end in requests(rows, starts):
            lengths[place] = computed[row] + end - start
            positions[start:end] = computed[row] + torch.arange(end - start)

    def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, starts, lengths, prompt_lengths, *_):
        for place, row, _start, end in requests(rows, starts):
            if lengths[place] > prompt_lengths[row]:
                inputs[end - 1] = sampled[row, 0]
        return starts[1 : len(rows) + 1].long() - 1

    def post_update_cpu(rows, computed, last, _bins, sampled, counts, _rejected, starts, tokens, lengths):
        for place, row, start, end in requests(rows, starts):
            if row < 0:
                continue
            if counts[place] > 0:
                last[row] = tokens[row, lengths[row]] = sampled[place, 0]
                lengths[row] += 1
            computed[row] += end - start

    def gumbel_sample_cpu(logits, *_):
        return logits.argmax(-1)


def install():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform

    if _cpu_ops.gumbel_sample_cpu is Kernels.gumbel_sample_cpu:
        return
    for name, kernel in vars(Kernels).items():
        if not name.startswith("_"):
            setattr(_cpu_ops, name, kernel)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    # On x86 it insists on Triton, which the runner chosen here does not use.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
    CpuPlatform.check_and_update_config = staticmethod(
        mock.patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    )
