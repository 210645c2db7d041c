# One image for the coordinator and the agents. Build it from the checkout's root.
# The base is any Debian image with Python 3.11 or later and its headers.
ARG BASE=python:3.12-slim

FROM ${BASE} AS system
RUN command -v tc || (apt-get update && apt-get install -y --no-install-recommends iproute2 \
    && rm -rf /var/lib/apt/lists/*)
# The official images ship no bytecode, which a throttled device would make anew at each start.
RUN python3 -c "import compileall, os; compileall.compile_dir(os.path.dirname(os.__file__), quiet=2)" \
    && groupadd --gid 7447 fedmocha && useradd --uid 7447 --gid 7447 fedmocha \
    && install -d -o fedmocha -g fedmocha -m 700 /state /device
ENV PATH=/opt/fedmocha/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# Apart from pyproject.toml's other settings, so that editing those reinstalls nothing.
FROM system AS lists
COPY pyproject.toml /source/
COPY deploy/requirements.py /source/deploy/
RUN cd /source && for group in run build; do python3 deploy/requirements.py $group > $group.txt; done

FROM system AS dependencies
# `wheel[s]` matches nothing where the folder is absent, and the packages then come from the index.
COPY deploy/requirements.py wheel[s] /wheels/
COPY --from=lists /source/run.txt /source/build.txt /
RUN if ls /wheels/*.whl > /dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels; fi \
    && python3 -m venv /opt/fedmocha && /opt/fedmocha/bin/pip install -q -r /run.txt \
    && /opt/fedmocha/bin/pip install -q --target /opt/build -r /build.txt

# The compiler stays in this stage.
FROM system AS wheel
COPY --from=dependencies /opt/build /opt/build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY deploy/build_kernels.py deploy/
COPY src src
COPY protos/src protos/src
COPY coordinator/src coordinator/src
COPY device_agent/src device_agent/src
RUN PYTHONPATH=/opt/build python3 -m hatchling build --target wheel --directory /dist

FROM system
COPY --from=dependencies /opt/fedmocha /opt/fedmocha
COPY --from=wheel /dist /dist
RUN pip install -q --no-index --no-deps /dist/*.whl
USER fedmocha
ENV FEDMOCHA_STATE=/state PYTHONUNBUFFERED=1
CMD ["fedmocha", "--help"]
