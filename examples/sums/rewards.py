"""A second reward, beside the built-in one for the right answer."""

import asyncio

from sparrowrl import Group, Rollout


async def brevity(group: Group, rollout: Rollout) -> float:
    await asyncio.sleep(0.5)  # A judge's API or a sandbox would be called here.
    return 1 / len(rollout.completion_tokens)
