# docker build -f docker/cpu.Dockerfile -t accel-cpu .
# docker run --rm --shm-size=2g accel-cpu
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates g++ git make mpich openmpi-bin python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*

# On PyPI, torch is a CUDA build of several gigabytes. An empty value leaves the choice of index to pip.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 VENV=/opt/venv
# Debian's own pip rejects typing_extensions from an index that serves PEP 658 metadata, as PyTorch's does.
RUN python3 -m venv $VENV \
 && $VENV/bin/pip install "pip>=23.2" \
 && $VENV/bin/pip install torch==2.13.0 ${TORCH_INDEX_URL:+--index-url $TORCH_INDEX_URL}

WORKDIR /accel
COPY . .
RUN TORCH_INDEX_URL= make setup
ENV PATH=$VENV/bin:$PATH
CMD ["make", "test"]
