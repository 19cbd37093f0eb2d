# One image for the controller and the agents. From the repository's root: docker build -f docker/Dockerfile -t isosweep .
# PyPI's torch brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
# The default torch is a CUDA 13 build, which needs driver 580 and has no kernels below sm_75, so none for a V100.
# To choose another, give pip's arguments for it, as in: --build-arg TORCH=torch==2.8.0
FROM python:3.11-slim-bookworm

# g++ is for torch.compile.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git tini \
    && rm -rf /var/lib/apt/lists/*

# The later steps keep this torch.
ARG TORCH=torch
RUN pip install --no-cache-dir $TORCH

# The dependencies alone, so that a change to the code reuses this layer.
COPY pyproject.toml /src/
RUN python -c 'import tomllib; p = tomllib.load(open("/src/pyproject.toml", "rb"))["project"]; print(*p["dependencies"], *p["optional-dependencies"]["postgres"], *p["optional-dependencies"]["s3"], sep="\n")' > /tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt

COPY README.md LICENSE /src/
COPY orchestrator /src/orchestrator
COPY trainer /src/trainer
# The template of `sweep init` is a link to this file.
COPY sweeps/hubert.yaml /src/sweeps/
RUN pip install --no-cache-dir --no-deps /src \
    && useradd --uid 1000 --create-home sweep \
    && install --directory --owner sweep --mode 755 /work /home/sweep/.cache \
    && install --directory --owner sweep --mode 700 /var/lib/isosweep \
    && install --directory --owner sweep --mode 755 /var/lib/isosweep/certificate
COPY --chown=sweep sweeps /work

# Some Kubernetes services mount NVIDIA's driver under /usr/local/nvidia, and leave the paths to the image.
ENV SWEEP_HOME=/var/lib/isosweep \
    PATH=/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /work
EXPOSE 7711
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["sweep", "health"]
ENTRYPOINT ["tini", "--", "sweep"]
CMD ["agent"]
