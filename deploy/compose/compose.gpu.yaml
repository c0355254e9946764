# Over compose.yaml: the learner on GPU 0, and vLLM on the GPUs listed under rollout.
services:
  head:
    image: afresh:gpu
    build:
      args:
        EXTRAS: vllm,hub,s3
        TORCH_BACKEND: ""

  # Replicas would all get the same GPUs. Keep one container, and list a GPU for each actor.
  rollout:
    image: afresh:gpu
    command: [ray, start, --address=head:6379, --labels=role=rollout, --block]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

  train:
    image: afresh:gpu
    # Were the rollout node late, afresh would see one GPU and plan to share it.
    command: [/project/config.toml, --learner.gpus_per_worker=1]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}
