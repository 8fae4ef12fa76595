# docker build -t rltrain .                                    CUDA, with torch's default build
# docker build -t rltrain --build-arg TORCH=cpu .              CPU only, several gigabytes smaller
# docker run --rm -v "$PWD:/work" --user "$(id -u)" rltrain algo=ppo env=HalfCheetah     add --gpus all for CUDA
FROM python:3.12-slim

# g++ is for the compiled update; EGL and OSMesa are for video without a display.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libegl1 libgl1 libosmesa6 \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH=cuda
ARG EXTRAS=all
RUN pip install --no-cache-dir uv \
    && case "$TORCH" in \
         cpu) uv pip install --system --no-cache --compile-bytecode --torch-backend cpu torch ;; \
         cuda) uv pip install --system --no-cache --compile-bytecode torch ;; \
         *) echo "TORCH must be cpu or cuda" >&2; exit 1 ;; \
       esac

COPY pyproject.toml README.md /opt/rltrain/
COPY conf /opt/rltrain/conf
COPY src /opt/rltrain/src
RUN pip install --no-cache-dir "/opt/rltrain[$EXTRAS]"

# The base image has no bytecode for the standard library, and only root could write it.
RUN python -m compileall -q -j 0 -x '/(site-packages|test|tests|lib2to3)/' /usr/local/lib/python3.12

# Any other user id, given with --user, has the same home, where Triton, Matplotlib and simulators keep their caches.
RUN useradd --create-home --uid 1000 trainer && chmod 1777 /home/trainer && install -d -o trainer /work
USER trainer
ENV USER=trainer HOME=/home/trainer TORCHINDUCTOR_CACHE_DIR=/tmp/torchinductor TRITON_CACHE_DIR=/tmp/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
WORKDIR /work
ENTRYPOINT ["rltrain"]
