# A Ray cluster on one machine's CPUs. docs/deploy.md says how to make the .env that holds the secrets.
name: afresh

x-environment: &environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?put it in .env}
  HF_TOKEN: # passed on if set

x-node: &node
  image: afresh:cpu
  pull_policy: never # the head builds it
  init: true # reaps Ray's processes
  shm_size: 12gb # Ray's object store, which the weights travel through
  environment: *environment
  volumes:
    - cache:/home/afresh/.cache

services:
  redis:
    image: redis:7.4
    user: redis
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${AFRESH_REDIS_PASSWORD:?put it in .env}
    # The password comes on stdin, since any user can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass $$REDISCLI_AUTH
        maxmemory-policy noeviction
        save ""
        appendonly no
        END
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  head:
    <<: *node
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: hub,s3
        TORCH_BACKEND: cpu
    command: [ray, start, --head, --port=6379, --num-cpus=0, --include-dashboard=false, --block]
    healthcheck:
      test: [CMD, ray, health-check, --address=head:6379]
      interval: 15s
      start_period: 60s

  rollout:
    <<: *node
    restart: on-failure
    # One CPU, so one actor in each container.
    command: [ray, start, --address=head:6379, --labels=role=rollout, --num-cpus=1, --block]
    depends_on:
      head: {condition: service_healthy}

  # The command must run on a node, so this container is one: the learner's.
  train:
    <<: *node
    environment:
      <<: *environment
      AFRESH_REDIS_URL: redis://:${AFRESH_REDIS_PASSWORD:?put it in .env}@redis:6379
      AFRESH_DASHBOARD_TOKEN: ${AFRESH_DASHBOARD_TOKEN:?put it in .env}
    # With exec, SIGTERM reaches afresh alone, and Ray is still there for the checkpoint.
    entrypoint:
      - sh
      - -c
      - >-
        ray start --address=head:6379 --labels=role=learner &&
        exec afresh train "$$@"
        --run.dir /runs/${RUN:-first}
        --cluster.address head:6379
        --rollout.labels.role rollout
        --learner.labels.role learner
        --monitor.host 0.0.0.0
        --monitor.port 8780
      - train
    command: [/project/config.toml]
    stop_grace_period: 10m
    ports:
      - 127.0.0.1:8780:8780
    volumes:
      - cache:/home/afresh/.cache
      - runs:/runs
      - ${PROJECT:-../../afresh/demo}:/project:ro
    # This also makes Compose stop the run before the services that it needs.
    depends_on:
      redis: {condition: service_healthy}
      head: {condition: service_healthy}
      rollout: {condition: service_started}

volumes:
  cache:
  runs:
