# One image for the head, the workers and `docker run`, and `--target slim` for bundles without
# Ray. docs/operations.md has the commands.

ARG BASE_IMAGE=python:3.11.14-slim-bookworm

FROM ${BASE_IMAGE} AS slim-build
# [storage] adds s3://, gs:// and the decision log.
ARG EXTRAS=
WORKDIR /src
COPY constraints.txt LICENSE ./
COPY deploy/lite deploy/lite
COPY app app
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt "./deploy/lite$EXTRAS"


FROM ${BASE_IMAGE} AS slim
COPY --from=slim-build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp
WORKDIR /app
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["policyserve"]
CMD ["serve", "--no-ray", "cartpole=demo", "--host", "0.0.0.0"]


FROM ${BASE_IMAGE} AS build
# cpu or cuda. The CUDA libraries come as wheels, so both start from the same base.
ARG DEVICE=cpu
# Optional. pip's default index has a CUDA build of torch, which runs on a CPU too but brings
# gigabytes of libraries. PyTorch's CPU index leaves them out.
ARG TORCH_INDEX=

RUN case "$DEVICE" in cpu | cuda) ;; *) echo "DEVICE must be cpu or cuda." >&2; exit 1 ;; esac \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# torch comes alone and first, so that the wrong build fails before it pulls those libraries.
COPY constraints.txt ./
RUN pip install --no-deps -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && found=$(sed -n "s/^cuda.* = '\([0-9]*\)\..*/CUDA \1/p" /opt/venv/lib/*/site-packages/torch/version.py) \
    && case "$DEVICE:${found:=CPU}:$TORCH_INDEX" in \
        cpu:CPU:* | "cuda:CUDA 13:"*) ;; \
        cpu:*:) echo "This image will be large. TORCH_INDEX makes it smaller." ;; \
        cpu:*) echo "TORCH_INDEX has a $found build of torch, and DEVICE is cpu." >&2; exit 1 ;; \
        *) echo "The index has a $found build of torch, but onnxruntime-gpu needs the libraries" \
            "of a CUDA 13 build. Set TORCH_INDEX to an index that has one." >&2; exit 1 ;; \
    esac

# The dependencies come before the source, so that a change of code does not install them again.
COPY pyproject.toml ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['minari'], sep='\n')" > needed.txt \
    && pip install -c constraints.txt -r needed.txt

COPY README.md LICENSE ./
COPY app app
RUN pip install --no-deps . && pip check \
    && ln -s /opt/venv/lib/*/site-packages/policyserve/serving/launcher/haproxy.sh /opt/venv/bin/policyserve-haproxy \
    && chmod +x /opt/venv/bin/policyserve-haproxy

# Both packages own the module `onnxruntime`, so only one may be installed.
RUN if [ "$DEVICE" = cuda ]; then \
        version=$(pip freeze | sed -n 's/^onnxruntime==//p') \
        && pip uninstall -y onnxruntime \
        && pip install -c constraints.txt "onnxruntime-gpu==$version"; \
    fi


FROM ${BASE_IMAGE}
# KubeRay probes workers with wget and grep. It may start Ray in a login shell, which resets PATH.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates wget \
    && rm -rf /var/lib/apt/lists/* \
    && echo 'export PATH=/opt/venv/bin:$PATH' > /etc/profile.d/policyserve.sh \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home policyserve
COPY --from=build /opt/venv /opt/venv
# ONNX Runtime finds the CUDA libraries that torch brought only through the system's loader.
RUN find /opt/venv -type d -path '*/nvidia/*' -name lib > /etc/ld.so.conf.d/cuda-wheels.conf \
    && ldconfig

ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
# Some clusters, such as GKE's, mount the GPU's driver here and do not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV RAY_SERVE_HAPROXY_BINARY_PATH=/opt/venv/bin/policyserve-haproxy
# For your own modules, connectors and envs. Only /tmp is written to.
WORKDIR /app
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["policyserve"]
CMD ["serve", "cartpole=demo", "--host", "0.0.0.0"]
