# One recipe for nodes and trainer, since code travels only within one version of Python.
FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# GKE mounts the GPU's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# A layer of its own, so that a change to lossfleet does not download it again.
ARG TORCH=2.13.0
# The CPU build, unless the image is for a GPU: the CUDA build is several GB larger.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url $TORCH_INDEX torch==$TORCH

COPY . /opt/lossfleet
RUN pip install "/opt/lossfleet[examples]"

RUN useradd --create-home --uid 1000 lossfleet
USER lossfleet
WORKDIR /home/lossfleet
# A new volume takes its owner from the folder that it is mounted on.
RUN mkdir -p .config/lossfleet out

CMD ["lossfleet", "serve", "--listen", "0.0.0.0:7450"]
