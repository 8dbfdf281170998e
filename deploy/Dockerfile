# From the repository's root: docker build -f deploy/Dockerfile -t snugllm .
FROM python:3.12-slim-bookworm

# Triton and the CPU kernels need a C compiler at start-up. PyTorch's wheels bring CUDA's libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# In a layer of its own, since it is most of the image.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

COPY pyproject.toml README.md LICENSE /opt/snugllm/
COPY src /opt/snugllm/src
RUN pip install --no-cache-dir "/opt/snugllm[media]"

# Any user may write the caches, so that `--user` can match the owner of a mounted folder.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home snugllm \
    && install --directory --mode 1777 /cache/huggingface /cache/kernels
ENV HOME=/tmp \
    USER=snugllm \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/kernels \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/cache/huggingface", "/cache/kernels"]
USER 10001
WORKDIR /tmp

EXPOSE 8000
# As in vLLM's image, the arguments are a model and the flags of `serve`.
ENTRYPOINT ["snugllm", "serve", "--host", "0.0.0.0"]
