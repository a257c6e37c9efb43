"""Fetching a file that is not on disk, and where MXNet keeps its data sets and models."""

import hashlib
import logging
import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from ._files import StrPath, atomic_write
from .errors import MissingFileError

_GLUON_REPO = "https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com/"

# Seconds without a byte.
_TIMEOUT = 30


def home(*parts: str) -> str:
    """A path under MXNET_HOME, or else ~/.mxnet."""
    return os.path.join(os.environ.get("MXNET_HOME") or os.path.expanduser("~/.mxnet"), *parts)


def gluon_url(path: str) -> str:
    """That of a file in Gluon's repository, or in the mirror that MXNET_GLUON_REPO names."""
    return f"{os.environ.get('MXNET_GLUON_REPO', _GLUON_REPO).rstrip('/')}/{path}"


def file_name(url: str) -> str:
    if not (name := urlsplit(url).path.rpartition("/")[2]):
        raise ValueError(f"'{url}' does not end in a file's name: say where to save it")
    return name


def has_sha1(path: StrPath, start: str) -> bool:
    digest = hashlib.sha1(usedforsecurity=False)
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest().startswith(start.lower())


def on_disk(url: str, path: StrPath) -> Path:
    """`path`, which is fetched from `url` if it is not there."""
    if not os.path.exists(path):
        fetch(url, path)
    return Path(path)


def fetch(
    url: str, path: StrPath, sha1: str | None = None, retries: int = 2, verify_ssl: bool = True
) -> None:
    """Write `path` whole, or leave it as it is."""
    import ssl
    from http.client import HTTPException
    from urllib.request import urlopen

    if retries < 0:
        raise ValueError(f"retries must be 0 or more, but is {retries}")
    context = ssl.create_default_context()
    if not verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("modtrain").info("downloading %s from %s", path, url)
    for remaining in range(retries, -1, -1):
        try:
            with (
                urlopen(url, timeout=_TIMEOUT, context=context) as reply,
                atomic_write(path) as file,
            ):
                shutil.copyfileobj(reply, file)
                file.flush()
                if getattr(reply, "length", None):
                    raise OSError(f"the connection closed {reply.length} bytes early")
                if sha1 and not has_sha1(file.name, sha1):
                    raise OSError(f"its SHA-1 is not {sha1}")
            return
        except (OSError, HTTPException) as error:
            if not remaining:
                raise MissingFileError(
                    f"'{os.fspath(path)}' could not be downloaded from {url} ({error}). Put the "
                    "file there yourself, and it is used."
                ) from error
