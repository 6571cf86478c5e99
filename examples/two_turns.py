"""A task of two turns: the model guesses a number, gets a hint, and guesses again.

    sparrow actor --hub @actor.url --rollout examples/two_turns.py:rollout

The trainer's rows look like {"prompt": "Guess my number, from 0 to 9:", "secret": 7}.
"""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sparrowrl import Job, Rollout, Sampler


def rollout(job: Job, sampler: Sampler) -> list[Rollout]:
    secret = job.fields["secret"]

    def finish(first: Rollout, seed: int) -> Rollout:
        # Tokens are only ever added: text could tokenize differently a second time.
        told = sampler.tokenizer.encode(hint(first.text, secret), add_special_tokens=False)
        prompt = [*first.prompt_tokens, *first.completion_tokens, *told]
        [second] = sampler.generate(replace(job, prompt=prompt, samples=1, seed=seed))
        return replace(
            sampler.join([first, second]),
            reward=float(guess(second.text) == secret),
            fields={"guesses": [guess(first.text), guess(second.text)]},
        )

    # Seeds come from the job's, so that the samples differ and do not depend on the actor.
    seeds = random.Random(job.seed).sample(range(2**31), job.samples)
    # The threads let an engine such as vLLM batch the second turns.
    with ThreadPoolExecutor(job.samples) as threads:
        return list(threads.map(finish, sampler.generate(job), seeds))


def guess(text: str) -> int | None:
    digit = re.search("[0-9]", text)
    return int(digit[0]) if digit else None


def hint(text: str, secret: int) -> str:
    number = guess(text)
    if number is None:
        return "\nThat is no number. Again:"
    if number == secret:
        return "\nRight. Say it again:"
    return f"\n{'Higher' if number < secret else 'Lower'}. Again:"
