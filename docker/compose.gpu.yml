# Gives the worker a GPU, and a CUDA build of PyTorch. The host needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f docker/compose.gpu.yml --profile target up -d

x-gpu: &gpu
  build:
    args:
      TORCH_INDEX: ${TORCH_INDEX:-https://pypi.org/simple}
  environment:
    # Not auto, which would train on the CPU if the GPU went missing.
    SFADA_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  source-worker: *gpu
  target-worker: *gpu
