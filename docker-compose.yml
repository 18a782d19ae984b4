# docker compose up --build --scale workers=3 --abort-on-container-exit
# docker compose cp trainer:/home/lossfleet/out/forecast.png .
#
# With an NVIDIA GPU for the model: docker compose run --build --rm trainer-gpu
name: lossfleet

x-trainer: &trainer
  build: .
  user: lossfleet
  init: true
  command: [python, /opt/lossfleet/examples/forecast.py, --output, out/forecast.png]
  environment:
    # This name has one record for each replica.
    LOSSFLEET_ADDRESS: workers:7450
  volumes:
    - key:/home/lossfleet/.config/lossfleet:ro
    - out:/home/lossfleet/out
  depends_on:
    workers:
      condition: service_healthy

services:
  workers:
    build: .
    user: lossfleet
    init: true
    command: [lossfleet, serve, --listen, "0.0.0.0:7450"]
    # A node starts one worker for each core of its quota.
    cpus: ${NODE_CPUS:-2}
    volumes:
      # The first node to start writes the key here.
      - key:/home/lossfleet/.config/lossfleet
    healthcheck:
      test: [CMD, lossfleet, status, "127.0.0.1:7450"]
      interval: 5s
      timeout: 15s
      start_period: 60s
    restart: on-failure
    # Time to drain.
    stop_grace_period: 60s

  trainer: *trainer

  trainer-gpu:
    <<: *trainer
    profiles: [gpu]
    build:
      context: .
      args:
        TORCH_INDEX: https://pypi.org/simple
    command: [python, /opt/lossfleet/examples/forecast.py, --device, cuda, --output, out/forecast.png]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  key:
  out:
