#!/bin/sh
# Trains Qwen3 on GSM8K's word problems, on every GPU of this machine. Run it again to resume.
# Later flags replace the ones here:
#
#     examples/gsm8k.sh --hub @run/trainer.url --model Qwen/Qwen3-8B
exec "${SPARROW_PYTHON:-python3}" -m torch.distributed.run \
    --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-gpu}" \
    -m -- sparrowrl train \
    --model Qwen/Qwen3-1.7B --dir gsm8k \
    --prompts openai/gsm8k --subset main --reward math \
    --system 'Work step by step, then put the number alone in \boxed{}. /no_think' \
    --batch-size 64 --group 8 --max-new-tokens 1024 --lr 1e-6 --recompute \
    "$@"
