# docker build --target cpu .    or with the target cuda, tensorrt or webgpu
# NVIDIA's libraries come as wheels, so the host needs only its driver and container toolkit.

FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /dist /source && cp /source/constraints.txt /dist

FROM python:3.11-slim AS base
RUN useradd --create-home --uid 1000 narrowcast && install --directory --owner narrowcast /data
ENV NARROWCAST_HOME=/data PIP_NO_CACHE_DIR=1 ORT_DISABLE_TELEMETRY=1
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["narrowcast"]
CMD ["serve", "--host", "0.0.0.0"]

FROM base AS cuda
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --constraint /dist/constraints.txt "$(ls /dist/*.whl)[s3,cuda]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER narrowcast

FROM cuda AS tensorrt
USER root
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --constraint /dist/constraints.txt "$(ls /dist/*.whl)[tensorrt]"
USER narrowcast

# Only the host's render group may open the GPU, and its number differs between hosts:
# docker run --device /dev/dri --group-add "$(stat -c %g /dev/dri/renderD128)" ...
FROM base AS webgpu
RUN apt-get update && apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --constraint /dist/constraints.txt "$(ls /dist/*.whl)[s3,webgpu]"
USER narrowcast

# For the target openvino too: docker build --target cpu --build-arg EXTRAS=s3,openvino .
FROM base AS cpu
ARG EXTRAS=s3
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --constraint /dist/constraints.txt "$(ls /dist/*.whl)[$EXTRAS]"
USER narrowcast
