# Three images: `--target operator`, `trainer` and `supervisor`. See docs/development.md.
# Each is ordered from what changes least to what changes most: torch, other dependencies, code.

# Any image with Python 3.11 or newer as `python3`, its venv module, libstdc++ and CA certificates.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS venv
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
# Slim bases ship without bytecode, and a read-only pod would compile it at every start.
RUN python3 -m venv /opt/venv \
    && python -m compileall -q -x 'test|lib2to3|-packages' \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

FROM venv AS torch
# Empty means pip's own index, whose torch is the CUDA build and also runs on a CPU.
ARG TORCH_INDEX=""
COPY requirements/torch.txt /opt/requirements/
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -r /opt/requirements/torch.txt

# The lists come from pyproject.toml, so its other edits leave the layers below as they are.
FROM venv AS requirements
COPY pyproject.toml requirements/extract.py /src/
RUN cd /src && mkdir /out \
    && python extract.py operator >/out/operator.txt \
    && python extract.py supervisor >/out/supervisor.txt \
    && python extract.py trainer deepspeed >/out/trainer.txt

FROM venv AS builder
COPY requirements/constraints.txt /opt/requirements/
RUN pip install --no-cache-dir -c /opt/requirements/constraints.txt hatchling
# SOURCE_DATE_EPOCH makes bytecode depend on the source's hash, not on file times, which copies
# round. The README is only metadata, and editing it should not rebuild an image.
ENV SOURCE_DATE_EPOCH=315532800 PIP_NO_CACHE_DIR=1
WORKDIR /src
RUN touch README.md LICENSE
COPY pyproject.toml ./
COPY api api

FROM builder AS operator-code
COPY operator operator
RUN pip install --quiet --no-deps --no-build-isolation --prefix /out . \
    && find /out/bin -type f ! -name mnist-operator -delete

FROM builder AS trainer-code
COPY trainer trainer
RUN pip install --quiet --no-deps --no-build-isolation --prefix /out . \
    && find /out/bin -type f ! -name mnist-train -delete

FROM venv AS operator
COPY requirements/constraints.txt /opt/requirements/
COPY --from=requirements /out/operator.txt /opt/requirements/
RUN pip install --no-cache-dir -c /opt/requirements/constraints.txt -r /opt/requirements/operator.txt \
    && echo 'mnist:x:65532:65532::/tmp:/usr/sbin/nologin' >>/etc/passwd
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["mnist-operator"]
COPY --from=operator-code /out /opt/venv

FROM venv AS portable-python
COPY requirements/constraints.txt /opt/requirements/
COPY --from=requirements /out/supervisor.txt /opt/requirements/
# Of TensorBoard only the messages are used, and of AWS only S3 and the ways to log in.
# pip is for images without one, so it must be one that still runs on Python 3.10.
RUN cd /opt/requirements \
    && install() { pip install --no-cache-dir --no-compile --target /opt/supervisor/packages -c constraints.txt "$@"; } \
    && grep -v ^tensorboard supervisor.txt >whole.txt \
    && install -r whole.txt protobuf pip==25.3 && install --no-deps tensorboard \
    && cd /opt/supervisor/packages && rm -r bin tensorboard/plugins tensorboard/webfiles.zip \
    && find botocore/data -mindepth 1 -maxdepth 1 -type d \
        ! -name s3 ! -name sts ! -name 'sso*' ! -name signin -exec rm -r {} +
COPY hack/images/portable_python.py /src/
RUN python /src/portable_python.py /opt/supervisor

FROM trainer-code AS supervisor-code
RUN mkdir /packages && cd /out/lib/python*/site-packages \
    && cp -R mnist_api mnist_runtime mnist_store mnist_supervisor *.dist-info /packages

# Lends the supervisor to a script's own image: it copies /opt/supervisor to the folder that it is given.
# Its `python` also reads and writes a run's storage for the kubectl plugin.
FROM venv AS supervisor
RUN echo /opt/supervisor/packages >"$(python -c 'import site; print(site.getsitepackages()[0])')/supervisor.pth"
COPY --from=portable-python /opt/supervisor /opt/supervisor
ENV HOME=/tmp
USER 65532:65532
ENTRYPOINT ["cp", "-R", "/opt/supervisor/."]
COPY --from=supervisor-code /packages /opt/supervisor/packages

FROM torch AS trainer-dependencies
ARG TORCH_INDEX=""
COPY requirements/torchvision.txt /opt/requirements/
RUN pip install --no-cache-dir --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
        -r /opt/requirements/torchvision.txt
COPY requirements/constraints.txt /opt/requirements/
COPY --from=requirements /out/trainer.txt /opt/requirements/
# Built in isolation, DeepSpeed does not see torch and records nothing of the building machine.
# The user has a name because torch looks it up for its cache folder.
RUN pip install --no-cache-dir --use-pep517 \
        -c /opt/requirements/constraints.txt -r /opt/requirements/trainer.txt \
    && echo 'mnist:x:65532:65532::/tmp:/usr/sbin/nologin' >>/etc/passwd

FROM trainer-dependencies AS mnist
# Unset means the official mirrors. Empty means none: the data then comes from pip's index.
ARG MNIST_MIRRORS
COPY --from=trainer-code /out /opt/venv
# Pods have a read-only root and maybe no internet, so Fashion-MNIST goes in too if it can be had.
RUN --mount=type=cache,target=/var/cache/mnist \
    fashion() { python -m mnist_trainer.data.mnist --dataset fashion-mnist /var/cache/mnist; } \
    && python -m mnist_trainer.data.mnist /var/cache/mnist \
    && { fashion || { apt-get update && apt-get install --yes dataset-fashion-mnist && fashion; } \
        || echo "warning: this image holds no Fashion-MNIST"; } \
    && cp -r /var/cache/mnist /opt/mnist && chmod -R a+rX /opt/mnist

FROM trainer-dependencies AS trainer
# torch.compile builds against Python's headers: C++ for a CPU, and Triton's launchers in C for a GPU.
RUN headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
    && missing="$(command -v g++ >/dev/null || echo g++) $(test -f "$headers/Python.h" || echo libpython3-dev)" \
    && if [ "$missing" != " " ] && command -v apt-get >/dev/null; then \
        apt-get update && apt-get install --yes --no-install-recommends $missing && rm -r /var/lib/apt/lists/*; \
    fi
# GKE mounts the GPU driver under /usr/local/nvidia and expects the image to look there.
ENV MNIST_DATA_DIR=/opt/mnist HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
USER 65532:65532
WORKDIR /tmp
ENTRYPOINT ["mnist-train"]
COPY --from=mnist /opt/mnist /opt/mnist
COPY --from=trainer-code /out /opt/venv
