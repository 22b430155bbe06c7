# CPU:   docker build -t fourclick .
# CUDA:  docker build -t fourclick --build-arg TORCH=cu130 .   and run it with --gpus all
# With detectron2, for pointrend models:  docker build -t fourclick --target detectron2 .
FROM mambaorg/micromamba:2 AS detectron2
COPY --chown=$MAMBA_USER . /source/
RUN micromamba install --yes --name base --file /source/environment.yml && micromamba clean --all --yes
USER root
RUN install -d -o "$MAMBA_USER" /models /editor-script
USER $MAMBA_USER
ENV MODEL_DIR=/models
EXPOSE 9090
ENTRYPOINT ["/usr/local/bin/_entrypoint.sh", "fourclick"]
CMD ["serve", "--host", "0.0.0.0"]

FROM python:3.12-slim
ARG TORCH=cpu

RUN useradd --create-home --uid 1001 fourclick && install -d -o fourclick /models /editor-script
COPY pyproject.toml README.md LICENSE /source/
COPY fourclick /source/fourclick
COPY ml_backend /source/ml_backend
COPY training /source/training
RUN pip install --no-cache-dir uv && uv pip install --system --no-cache --compile-bytecode --torch-backend "$TORCH" /source

USER fourclick
WORKDIR /home/fourclick
# Download and convert the encoder at build time, so that the container starts quickly and offline.
RUN python -c "import fourclick; fourclick.Segmenter()"

ENV MODEL_DIR=/models
EXPOSE 9090
HEALTHCHECK --interval=10s --start-period=120s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9090, timeout=3); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["fourclick"]
CMD ["serve", "--host", "0.0.0.0"]
