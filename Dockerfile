# docker build -t ballast .
# docker build -t ballast:cpu --build-arg VARIANT=cpu .
ARG VARIANT=cuda
ARG CUDA_VERSION=13.0.2

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS toolchain-cuda
FROM ubuntu:24.04 AS toolchain-cpu
# The "base" image has the driver's hooks and none of the toolkit's large libraries.
FROM nvidia/cuda:${CUDA_VERSION}-base-ubuntu24.04 AS base-cuda
FROM ubuntu:24.04 AS base-cpu

# hadolint ignore=DL3006
FROM toolchain-${VARIANT} AS build
WORKDIR /src
COPY packages.txt ./
COPY scripts/install_packages.sh scripts/
RUN scripts/install_packages.sh build
COPY . .
ARG CUDA_ARCHITECTURES="80;90a;100;120;80-virtual;120-virtual"
RUN cmake -B build -G Ninja -DBALLAST_CUDA_ARCHITECTURES="${CUDA_ARCHITECTURES}" \
    && cmake --build build \
    && cmake --install build --prefix /installed --strip \
    && scripts/runtime_needs.sh /installed/bin/ballastd /runtime

# hadolint ignore=DL3006
FROM base-${VARIANT}
COPY --from=build /runtime/packages /tmp/packages
# hadolint ignore=DL3008
RUN apt-get update \
    && xargs -a /tmp/packages apt-get install --yes --no-install-recommends \
    && rm -r /tmp/packages /var/lib/apt/lists/*
COPY --from=build /runtime/lib/ /usr/local/lib/
COPY --from=build /installed/bin/ballastd /usr/local/bin/
RUN ldconfig && ballastd --version && install -d -o 65532 -g 65532 /store

# Nothing is written outside --store_dir, so the root file system can be read-only.
ENV CUDA_CACHE_DISABLE=1
USER 65532:65532
EXPOSE 50051 9051
ENTRYPOINT ["ballastd", "--listen=0.0.0.0:50051", "--metrics_listen=0.0.0.0:9051"]
