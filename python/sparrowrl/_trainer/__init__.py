"""The trainer's side of a run: publishing versions, and trading prompts for rollouts."""
