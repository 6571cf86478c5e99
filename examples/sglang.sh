#!/bin/bash
# Serves a hub's newest version with SGLang, on $PORT (30000). Further flags go to SGLang:
#
#     examples/sglang.sh @actor.url /dev/shm/model --tp-size 2
#
# If the server misses a version or the follower ends, both are stopped and this exits 1.
set -eu
hub=${1:?give the actor URL of a hub, or @FILE}
folder=${2:?give a folder for the model, on tmpfs}
shift 2
export PORT=${PORT:-30000}
export UPDATE
UPDATE=$(dirname "$0")/sglang_update.py
# Without this key SGLang refuses every update. Both it and the update script read it from here.
export SGLANG_ADMIN_API_KEY
: "${SGLANG_ADMIN_API_KEY:=$(python3 -c 'import secrets; print(secrets.token_hex())')}"
# Or after SIGTERM it would go on serving for as long as requests keep coming.
export SGLANG_FORCE_SHUTDOWN=1

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
trap 'exit 0' INT TERM

sparrow follow --hub "$hub" --dir "$folder" --until 0 &
wait $!
# This sets no time limit. It passes SIGTERM on, and kills a server that hangs on its way out.
timeout --foreground --kill-after=20 0 \
    python3 -m sglang.launch_server --model-path "$folder/current" --port "$PORT" "$@" &
export SERVER=$!
sparrow follow --hub "$hub" --dir "$folder" \
    --exec 'python3 "$UPDATE" "http://127.0.0.1:$PORT" || kill "$SERVER"' &
wait -n || true
echo "sglang.sh: stopping, so that no old weights are served" >&2
exit 1
