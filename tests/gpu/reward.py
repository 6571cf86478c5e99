"""A reward that differs between a random model's samples."""


def even_share(group, rollout):
    tokens = rollout.completion_tokens
    return sum(token % 2 == 0 for token in tokens) / len(tokens)
