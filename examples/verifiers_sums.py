"""A `verifiers` environment: sums, and a harness that asks the model once."""

import random
import re
from collections.abc import Iterator

import verifiers.v1 as vf
from openai import AsyncOpenAI

__all__ = ["OneReply", "Sums"]


class Question(vf.TaskData):  # type: ignore[misc]
    answer: int


class Sum(vf.Task[Question]):  # type: ignore[misc]
    @vf.reward  # type: ignore[untyped-decorator]
    async def is_right(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(self.data.answer)])


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):  # type: ignore[misc]
    INFINITE = True

    def load(self) -> Iterator[Sum]:
        numbers = random.Random(0)
        while True:
            a, b = numbers.randint(1, 20), numbers.randint(1, 20)
            yield Sum(Question(prompt=f"What is {a} + {b}?", answer=a + b))


class OneReply(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    """It runs in this process. verifiers' own harnesses first install their programs."""

    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Question,
    ) -> vf.ProgramResult:
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=3600) as client:
            await client.chat.completions.create(
                model=ctx.model, messages=[{"role": "user", "content": data.prompt}]
            )
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
