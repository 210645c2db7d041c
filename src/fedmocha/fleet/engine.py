"""Reaching the Docker engine, and building the image on it."""

import json
import logging
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import docker
from docker.errors import APIError, DockerException

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.fleet import plan

log = logging.getLogger(__name__)


@contextmanager
def connect() -> Iterator[docker.DockerClient]:
    """The engine that the `docker` command would use. Its refusals become one line."""
    try:
        client = docker.from_env(timeout=300)
    except DockerException as error:
        denied = "PermissionError" in str(error)
        cause = "this user may not use the Docker engine" if denied else "no Docker engine answers"
        raise FedmochaError(f"{cause}: `fedmocha run` trains without containers") from error
    with closing(client):
        try:
            yield client
        except APIError as error:
            if re.search("already allocated|address already in use", str(error.explanation)):
                raise InputError("the page's port is in use: give another --page-port") from error
            raise FedmochaError(f"Docker refused: {error.explanation}") from error


def checkout() -> Path:
    """The folder that this fedmocha was installed from."""
    origin = json.loads(distribution("fedmocha").read_text("direct_url.json") or "{}")
    if "dir_info" not in origin:
        raise InputError("the image is built from a checkout: give --source FOLDER or --image NAME")
    return Path(url2pathname(urlsplit(origin["url"]).path))


def build_image(client: docker.DockerClient, source: Path, tag: str = plan.IMAGE) -> None:
    if not (source / plan.DOCKERFILE).is_file():
        raise InputError(f"{source} has no {plan.DOCKERFILE}: give a checkout as --source")
    log.info("building the image %s from %s (minutes, the first time)", tag, source)
    last_lines: deque[str] = deque(maxlen=4)
    for event in client.api.build(
        path=str(source),
        dockerfile=plan.DOCKERFILE,
        tag=tag,
        buildargs={"BASE": os.environ.get("FEDMOCHA_BASE_IMAGE") or plan.BASE_IMAGE},
        forcerm=True,
        rm=True,
        decode=True,
    ):
        if "error" in event:
            raise FedmochaError(
                f"cannot build the image: {event['error']} ({' '.join(last_lines)})"
            )
        if line := event.get("stream", "").strip():
            log.debug("%s", line)
            last_lines.append(line)
