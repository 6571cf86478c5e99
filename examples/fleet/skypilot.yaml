# One spot actor, which SkyPilot starts again wherever it can:
#
#     git archive -o sparrow.tar.gz HEAD
#     SPARROW_HUB=$(cat actor.url) sky jobs launch -dy --secret SPARROW_HUB examples/fleet/skypilot.yaml
name: sparrow-actor
# Not a workdir, which would upload any hub's folder in it, and so the trainer's token.
file_mounts:
  ~/sparrow.tar.gz: sparrow.tar.gz
resources:
  accelerators: L40S:1
  memory: 32+
  disk_size: 100
  use_spot: true
  job_recovery: {max_restarts_on_errors: 3}
secrets:
  SPARROW_HUB: null
envs:
  ENGINE: vllm
  METADATA: http://169.254.169.254

setup: |
  set -e
  sudo apt-get update
  sudo apt-get install -y --no-install-recommends curl python3-venv python3-dev gcc libc6-dev pkg-config \
    libssl-dev libzstd-dev libxxhash-dev libjansson-dev libcurl4-openssl-dev libsqlite3-dev libexpat1-dev
  python3 -m venv ~/sparrow-venv
  ~/sparrow-venv/bin/pip install "$HOME/sparrow.tar.gz[$ENGINE]"

run: |
  ask() { curl -fs --max-time 2 --noproxy '*' "$METADATA/$1" "${@:2}"; }
  # SkyPilot passes no notice on, so ask AWS, Google Cloud and Azure for theirs.
  is_noticed() {
    token=$(ask latest/api/token -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60')
    ask latest/meta-data/spot/instance-action -H "X-aws-ec2-metadata-token: $token" | grep '"action"' ||
      ask computeMetadata/v1/instance/preempted -H 'Metadata-Flavor: Google' | grep -x TRUE ||
      ask 'metadata/scheduledevents?api-version=2020-07-01' -H 'Metadata: true' | grep '"Preempt"'
  }
  . ~/sparrow-venv/bin/activate
  sparrow actor --engine "$ENGINE" --replicas "$SKYPILOT_NUM_GPUS_PER_NODE" --region auto \
    --wait-for-hub 3600 &
  actor=$!
  trap 'kill $actor; wait $actor; exit 1' TERM INT
  while kill -0 $actor 2>/dev/null; do
    # Outlast the machine: SkyPilot would take an exit for the end of the job.
    if is_noticed; then kill $actor; sleep 600; fi
    sleep 2
  done
  exit 1
