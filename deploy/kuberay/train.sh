#!/bin/sh
# The RayJob's entrypoint. It runs in the head pod.
set -eu

afresh train /project/config.toml --run.dir "$RUN_DIR"

# A stopped run exits 0, and KubeRay retries only failures. The head's preStop hook leaves this mark.
if [ -e "$HOME/.evicted" ]; then
  echo "The head pod is being removed. A retry resumes the run." >&2
  exit 75
fi
