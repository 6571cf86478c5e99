"""The bookkeeping and the random draw of vLLM's newest model runner, which no CPU build has yet.

tools/install-vllm-release puts these in the place of the compiled ones. They handle one new token
for each request and step, and never touch a weight.
"""

import torch


def _requests(slots, starts):
    """Each request's row in the batch, its slot in the runner's state, and its run of tokens."""
    bounds = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, slice(bounds[row], bounds[row + 1])


def _positions(run, done):
    return torch.arange(run.stop - run.start) + done


def gather_block_table_cpu(table, out, slots, _counts, padded):
    out[:padded] = 0
    out[: len(slots)] = table[slots]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, enabled, padding):
    out.fill_(padding)
    for _, slot, run in _requests(slots, starts) if enabled else ():
        blocks = table[slot, positions[run] // block_size].long()
        out[run] = blocks * block_size + positions[run] % block_size


def prepare_prefill_inputs_cpu(inputs, _lookahead, slots, starts, tokens, prompt_lengths, done):
    for _, slot, run in _requests(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            inputs[run] = tokens[slot, _positions(run, done[slot])]


def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for row, slot, run in _requests(slots, starts):
        positions[run] = _positions(run, done[slot])
        lengths[row] = positions[run.stop - 1] + 1


def prepare_mrope_positions_cpu(positions, _prompts, _shifts, slots, starts, _lengths, done):
    """Text has the same position on every axis."""
    for _, slot, run in _requests(slots, starts):
        positions[:, run] = _positions(run, done[slot])


def combine_sampled_and_draft_tokens_cpu(inputs, slots, last, starts, lengths, prompt_lengths, *_):
    for row, slot, run in _requests(slots, starts):
        if lengths[row] > prompt_lengths[slot]:
            inputs[run.stop - 1] = last[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(slots, done, last, _counts, sampled, made, _rejected, starts, tokens, totals):
    for row, slot, run in _requests(slots, starts):
        done[slot] += run.stop - run.start
        if made[row]:
            last[slot] = tokens[slot, totals[slot]] = sampled[row, 0].item()
            totals[slot] += 1


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    tokens = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperatures[slot]:
            seed = hash((int(seeds[slot]), int(positions[row])))
            scaled = logits[row].float() / (temperatures[slot] if apply_temperature else 1)
            generator = torch.Generator().manual_seed(seed)
            tokens[row] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)[0]
    return tokens
