# The `celer` command, for the CPU and for NVIDIA's GPUs. docs/deployment.md says how to run it.

FROM rust:1.94-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -r /var/lib/apt/lists
WORKDIR /celer
COPY . .
RUN cargo xtask dist

FROM python:3.13-slim-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists
# The `cuda` extra is NVRTC. The rest of CUDA that celer needs is the driver, which `--gpus` brings from the host.
RUN --mount=type=bind,from=build,source=/celer/target/dist,target=/dist \
    pip install --no-cache-dir "$(echo /dist/celer-*.whl)[cuda]"
RUN useradd --create-home --uid 1000 celer && install --directory --owner=celer /cache

USER 1000
# The cache holds both the models and the compiled kernels.
ENV XDG_CACHE_HOME=/cache CELER_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
EXPOSE 8080
# Linux drops the signals that a container's first process has no handler for, so celer must not be the first.
ENTRYPOINT ["tini", "--", "celer"]
CMD ["serve"]
