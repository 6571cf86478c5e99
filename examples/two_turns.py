"""A task of two turns: the model guesses a number, gets a hint, and guesses again.

    sparrow actor --hub @actor.url --rollout examples/two_turns.py:rollout

The trainer's rows look like {"prompt": "Guess my number, from 0 to 9:", "secret": 7}.
"""

import re

from sparrowrl import Chat, Job, Rollout, Sampler


def rollout(job: Job, sampler: Sampler) -> list[Rollout]:
    secret = job.fields["secret"]

    def play(chat: Chat) -> float:
        first = guess(chat.reply())
        chat.add(hint(first, secret))
        second = guess(chat.reply())
        chat.fields["guesses"] = [first, second]
        return float(second == secret)

    return sampler.chats(job, play, max_tokens=256)


def guess(reply: str | None) -> int | None:
    """There is no reply once the episode has run out of tokens."""
    digit = re.search("[0-9]", reply or "")
    return int(digit[0]) if digit else None


def hint(number: int | None, secret: int) -> str:
    if number is None:
        return "\nThat is no number. Again:"
    if number == secret:
        return "\nRight. Say it again:"
    return f"\n{'Higher' if number < secret else 'Lower'}. Again:"
