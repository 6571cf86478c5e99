"""A user's own reward and agent loop, which know nothing of Sparrow."""

from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput


def reward(data_source, solution_str, ground_truth, extra_info=None):
    return sum(map(str.isalpha, solution_str)) / 16


class TwoTurns(AgentLoopBase):
    """Hears from a tool between two replies."""

    async def run(self, sampling_params, **row):
        prompt = self.tokenizer.apply_chat_template(
            list(row["raw_prompt"]), add_generation_prompt=True, return_dict=False
        )
        name, tokens, mask, logprobs, steps = uuid4().hex, [], [], [], []
        for tool in (self.tokenizer.encode("\ntool: 42\n"), []):
            turn = await self.server_manager.generate(
                name,
                prompt_ids=prompt + tokens,
                sampling_params=sampling_params | {"max_tokens": 8},
            )
            tokens += turn.token_ids + tool
            mask += [1] * len(turn.token_ids) + [0] * len(tool)
            logprobs += turn.log_probs + [0.0] * len(tool)
            steps += [turn.extra_fields[f"{end}_global_steps"] for end in ("min", "max")]
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=tokens,
            response_mask=mask,
            response_logprobs=logprobs,
            num_turns=4,
            metrics={},
            extra_fields={"min_global_steps": min(steps), "max_global_steps": max(steps)},
        )
