# docs/containers.md says how to make the three secrets, and to start this with --profile gpu or --profile cpu.
x-image: &image
  image: isosweep
  build: {context: .., dockerfile: docker/Dockerfile}
  restart: unless-stopped

x-wandb: &wandb
  WANDB_API_KEY:  # empty: taken from the shell or .env, if it is set there
  WANDB_BASE_URL:

x-agent: &agent
  <<: *image
  command: [agent]
  environment:
    <<: *wandb
    SWEEP_URL: https://controller:7711
    SWEEP_CA: /var/lib/isosweep/certificate/controller.pem
    SWEEP_TOKEN: ${SWEEP_AGENT_TOKEN:?Put a random one in docker/.env}
  volumes:
    - ${SWEEP_PROJECT:-../sweeps}:/work  # not this folder or one above it, since .env has the operator's token
    - cache:/home/sweep/.cache
    - certificate:/var/lib/isosweep/certificate:ro
  depends_on:
    controller: {condition: service_healthy}  # it has written its certificate by then
  shm_size: 8gb  # loader workers pass batches through it
  stop_grace_period: 330s  # an agent takes up to 300 s to checkpoint its trials and hand them back

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: sweep
      POSTGRES_DB: sweeps
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Put a random one in docker/.env}
    volumes:
      - database:/var/lib/postgresql/data
    networks: [storage]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=sweep, --dbname=sweeps]
      interval: 5s
      retries: 24

  controller:
    <<: *image
    command: [serve, --host, 0.0.0.0, --port, "7711"]
    environment:
      <<: *wandb
      SWEEP_DB: postgresql://sweep@database/sweeps
      PGPASSWORD: ${POSTGRES_PASSWORD:?Put a random one in docker/.env}
      SWEEP_AGENT_TOKEN: ${SWEEP_AGENT_TOKEN:?Put a random one in docker/.env}
      SWEEP_OPERATOR_TOKEN: ${SWEEP_OPERATOR_TOKEN:?Put a random one in docker/.env}
    ports:
      - 127.0.0.1:7711:7711
    volumes:
      - state:/var/lib/isosweep
      - certificate:/var/lib/isosweep/certificate  # shared with the agents; the key is not in it
      - ${SWEEP_PROJECT:-../sweeps}:/work:ro  # for `sweep launch` in this container
    networks: [default, storage]
    depends_on:
      database: {condition: service_healthy}

  gpu-agent:
    <<: *agent
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu-agent:
    <<: *agent
    profiles: [cpu]
    command: [agent, --devices, cpu]

networks:
  storage: {internal: true}

volumes:
  cache:
  certificate:
  database:
  state:
