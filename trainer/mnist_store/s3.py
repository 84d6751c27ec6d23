"""A folder in an S3-compatible bucket. Only this module imports boto3."""

import contextlib
import functools
import io
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import IO, Any, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConfigParseError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from urllib3.exceptions import HTTPError

from mnist_api.names import MANIFEST_FILE, MODEL_FILES, REPORT_FILE, RESULT_FILE
from mnist_store.folder import Guard, StorageError
from mnist_store.ordered_map import ordered_map

_T = TypeVar("_T")
log = logging.getLogger(__name__)
_chance = random.SystemRandom()  # the global generator may be seeded for the training
# A larger file travels in parts, as one connection gets only a share of what a server can give.
_LARGEST_WHOLE = 64 * 2**20
_PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000
_TRANSFERS = 8
_THROTTLED_SECONDS = 15
_TOP_FILES = (*MODEL_FILES, MANIFEST_FILE, REPORT_FILE, RESULT_FILE)
_CONFIG = Config(
    connect_timeout=3,
    max_pool_connections=64,
    read_timeout=15,
    retries={"mode": "standard", "total_max_attempts": 2},
    # Many compatible servers refuse boto3's default checksum trailers. Checkpoints carry their own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
# Joining the parts may take minutes, in which not every server sends a sign of life.
_JOINING = _CONFIG.merge(Config(read_timeout=300))
_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (storage.s3.secretName), or the service account"
_RIGHTS = "check the keys, and that they may list the bucket and get, put and delete its objects"
_REGION = "set the bucket's region (storage.s3.region, or AWS_REGION)"
_LASTING = {
    "NoSuchBucket": "create the bucket, or mend the URL",
    "InvalidAccessKeyId": _KEYS,
    "SignatureDoesNotMatch": _KEYS,
    "AccessDenied": _RIGHTS,
    "403": _RIGHTS,
    "InvalidBucketName": "mend the bucket's name in the URL",
    "AuthorizationHeaderMalformed": _REGION,
    "IllegalLocationConstraintException": _REGION,
    "PermanentRedirect": _REGION,
    "RequestTimeTooSkewed": "set this machine's clock",
    "EntityTooLarge": "use a claim for files of this size",
}
_SERVER = "check the S3 server, its endpoint and its free space"
_RATE = "the server limits the rate of requests, so raise that limit or give fewer runs this prefix"
# The object is not what the condition says: changed, being changed, or deleted.
_CONDITION_FAILED = ("PreconditionFailed", "412", "ConditionalRequestConflict", "NoSuchKey")
_NOT_IMPLEMENTED = ("NotImplemented", "501")
_NOT_ALLOWED = ("AccessDenied", "403", "MethodNotAllowed", "405", *_NOT_IMPLEMENTED)
# The answer to a HEAD has no body, so its code is the status.
_THROTTLED = ("SlowDown", "SlowDownRead", "SlowDownWrite", "TooManyRequests", "429", "503")


class _Connections:
    """Of one process, because a forked rank must share neither its parent's sockets nor its locks."""

    def __init__(self) -> None:
        self._clients: dict[Config, Any] = {}
        self._lock = threading.Lock()
        self.transfers = threading.Semaphore(_TRANSFERS)
        """Held for each part on its way, however many threads read and write."""

    def client(self, config: Config) -> Any:
        with self._lock:
            if config not in self._clients:
                # boto3 itself reads only AWS_DEFAULT_REGION.
                session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
                self._clients[config] = session.client("s3", config=config)
            return self._clients[config]


class _ReplacedError(Exception):
    """The file was replaced or deleted between two of its parts."""


class S3Folder:
    """Any number of threads may use it at once."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._by_process: dict[int, _Connections] = {}
        # What this server has shown of itself, so that no later file is sent twice.
        self._bare_etags = False
        self._unknown_conditions: set[str] = set()
        self.location = f"s3://{bucket}/{prefix}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(_ReplacedError), self._opened(name) as found:
            if found and found["ContentLength"] > _LARGEST_WHOLE:
                return self._read_parts(name, found)
            return found["Body"].read() if found else None
        with self.stream(name) as found:
            return found[1].read() if found else None

    @contextlib.contextmanager
    def stream(self, name: str) -> Iterator[tuple[int, IO[bytes]] | None]:
        """In one request, which gives one version of the file however slowly it is read."""
        with self._opened(name) as found:
            yield found and (found["ContentLength"], found["Body"])

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with self._explained("read", name):
            content: bytes = self._get(name, Range=f"bytes={start}-{stop - 1}")["Body"].read()
            return content

    def sizes(self, beginning: str = "") -> Iterator[tuple[str, int]]:
        """Each file whose name begins so, as the listing comes in."""
        return ((name, size) for name, size, _ in self.files(beginning))

    def files(self, beginning: str) -> Iterator[tuple[str, int, datetime]]:
        """As `sizes`, with the time of each upload."""
        with self._explained("list", beginning.rstrip("/")):
            for entry in self._listing("list_objects_v2", "Contents", self._prefix + beginning):
                if not entry["Key"].endswith("/"):
                    yield entry["Key"].removeprefix(self._prefix), entry["Size"], entry["LastModified"]

    def write_pieces(self, name: str, pieces: Iterable[bytes], *, guard: Guard = None) -> None:
        """Each piece is a part, so all but the last need 5 MiB. It holds no more than it is sending."""
        self._write_parts(name, pieces, self._send_part, guard)

    def join(self, name: str, sources: list[str], *, guard: Guard, before_each: Callable[[], None]) -> None:
        """Makes one file of stored ones, within the server if it can. All but the last need 5 MiB."""

        def copy(upload: dict[str, str], number: int, source: str) -> str:
            before_each()
            with _ignoring(*_NOT_ALLOWED, "InvalidArgument", "InvalidRequest"):
                part = _retry_throttled(
                    self._client.upload_part_copy,
                    **upload,
                    PartNumber=number,
                    CopySource=self._address(source),
                )
                if etag := part.get("CopyPartResult", {}).get("ETag"):
                    return str(etag)
            return self._send_part(upload, number, self._get(source)["Body"].read())

        self._write_parts(name, sources, copy, guard)

    def names(self, subfolder: str) -> list[str]:
        return sorted(name for name, _ in self.sizes(subfolder and f"{subfolder}/"))

    def write(self, name: str, content: bytes, *, guard: Guard = None) -> None:
        if len(content) > _LARGEST_WHOLE:
            size = max(_PART_BYTES, len(content) // _MOST_PARTS + 1)

            def send(upload: dict[str, str], number: int, start: int) -> str:
                return self._send_part(upload, number, content[start : start + size])

            self._write_parts(name, range(0, len(content), size), send, guard)
            return
        with self._explained("write", name):
            put = functools.partial(self._client.put_object, **self._address(name), Body=content)
            _retry_throttled(self._publish, name, put, guard)

    def copy(self, name: str, new_name: str) -> bool:
        with self._explained("write", new_name), contextlib.suppress(ClientError):
            answer = _retry_throttled(
                self._client.copy_object, **self._address(new_name), CopySource=self._address(name)
            )
            return "CopyObjectResult" in answer  # a server that knows no copies stores an empty object
        return False

    def cancel_writes(self, subfolder: str = "") -> None:
        """Aborts multipart uploads, if the keys may. An unfinished PUT leaves nothing."""
        prefix = f"{self._prefix}{subfolder}/" if subfolder else self._prefix
        with self._explained("clean", subfolder), _ignoring(*_NOT_ALLOWED):
            for upload in list(self._listing("list_multipart_uploads", "Uploads", prefix)):
                file = upload["Key"].removeprefix(prefix)
                # The top may be shared with the user's own files, and an upload does not say whose it is.
                if subfolder or file in _TOP_FILES:
                    self._abort(upload["Key"], upload["UploadId"])

    def extend(self, name: str, content: bytes, stored: int) -> None:
        self.write(name, content)

    def delete(self, name: str) -> None:
        with self._explained("delete", name), _ignoring("NoSuchKey"):  # Google's answer if it is gone
            _retry_throttled(self._client.delete_object, **self._address(name))

    def lock(self) -> contextlib.AbstractContextManager[object]:
        """S3 has no lock that ends with its holder. Of two runs, the fence stops the older."""
        return contextlib.nullcontext()

    @property
    def _client(self) -> Any:
        return self._connections.client(_CONFIG)

    @property
    def _connections(self) -> _Connections:
        return self._by_process.get(os.getpid()) or self._by_process.setdefault(os.getpid(), _Connections())

    def _listing(self, operation: str, field: str, prefix: str) -> Iterator[Any]:
        for page in self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=prefix):
            yield from page.get(field, [])

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _get(self, name: str, **fields: str) -> Any:
        return _retry_throttled(self._client.get_object, **self._address(name), **fields)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        """The answer to a GET, with its body unread, or None if there is no such file."""
        with self._explained("read", name):
            found = None
            with _ignoring("NoSuchKey"):
                found = self._get(name)
            with contextlib.closing(found["Body"]) if found else contextlib.nullcontext():
                yield found

    def _read_parts(self, name: str, whole: Any) -> bytes:
        """Of the version that `whole` began to give. A BytesIO hands over its content without a copy."""
        whole["Body"].close()
        size, content = whole["ContentLength"], io.BytesIO()
        content.seek(size - 1)
        content.write(b"\0")

        def fetch(start: int) -> None:
            stop = min(start + _PART_BYTES, size)
            with self._connections.transfers, _ignoring("NoSuchKey", "InvalidRange"):
                part = self._get(name, Range=f"bytes={start}-{stop - 1}")
                with contextlib.closing(part["Body"]):
                    if (part.get("ETag"), part["ContentLength"]) == (whole.get("ETag"), stop - start):
                        view[start:stop] = part["Body"].read()
                        return
            raise _ReplacedError

        with content.getbuffer() as view:
            list(ordered_map(fetch, range(0, size, _PART_BYTES), _TRANSFERS))
        return content.getvalue()

    def _send_part(self, upload: dict[str, str], number: int, content: bytes) -> str:
        return str(
            _retry_throttled(self._client.upload_part, **upload, PartNumber=number, Body=content)["ETag"]
        )

    def _write_parts(
        self, name: str, sources: Iterable[_T], send: Callable[[dict[str, str], int, _T], str], guard: Guard
    ) -> None:
        """`send` stores a source as the part of that number, and returns its ETag."""

        def send_numbered(numbered: tuple[int, _T]) -> dict[str, object]:
            with self._connections.transfers:
                return {"PartNumber": numbered[0], "ETag": send(upload, *numbered)}

        with self._explained("write", name), self._multipart_upload(name) as upload:
            parts = list(ordered_map(send_numbered, enumerate(sources, start=1), _TRANSFERS))
            join = self._connections.client(_JOINING).complete_multipart_upload
            publish = functools.partial(join, **upload, MultipartUpload={"Parts": parts})
            _retry_throttled(self._publish, name, publish, guard)

    @contextlib.contextmanager
    def _multipart_upload(self, name: str) -> Iterator[dict[str, str]]:
        """Aborted after a failure, as its parts would be billed until then."""
        address = self._address(name)
        upload_id = _retry_throttled(self._client.create_multipart_upload, **address)["UploadId"]
        try:
            yield {**address, "UploadId": upload_id}
        except BaseException:
            try:
                self._abort(address["Key"], upload_id)
            except (BotoCoreError, ClientError) as error:
                log.warning("The parts of %s/%s stay in the bucket: %s", self.location, name, error)
            raise

    def _abort(self, key: str, upload_id: str) -> None:
        with _ignoring("NoSuchUpload"):
            self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload_id)

    def _publish(self, name: str, publish: Callable[..., object], guard: Guard) -> None:
        """Every try looks, asks the guard, and writes only over what it saw, so each is fenced by itself.

        A refusal does not prove a successor: the server may want its ETag spelled otherwise, or boto3 may
        have repeated a request whose answer was lost. Only the guard can tell.
        """
        if guard is None:
            publish()
            return
        etag, bare = self._etag(name), self._bare_etags
        for tries_left in (2, 1, 0):
            # After the look: whatever a successor writes after the guard then fails the condition.
            guard()
            header, value = ("IfMatch", etag.strip('"') if bare else etag) if etag else ("IfNoneMatch", "*")
            try:
                publish(**({} if header in self._unknown_conditions else {header: value}))
            except ClientError as error:
                if not tries_left or _code(error) not in (*_CONDITION_FAILED, *_NOT_IMPLEMENTED):
                    raise
                seen, etag = etag, self._etag(name)
                if _code(error) in _NOT_IMPLEMENTED:
                    self._unknown_conditions.add(header)  # the guard is then all that this server allows
                elif etag and etag == seen:
                    bare = not bare  # older Ceph and Spaces take the quotes for a part of the ETag
            else:
                self._bare_etags = bare
                return

    def _etag(self, name: str) -> str | None:
        with _ignoring("404", "NoSuchKey"):
            return str(self._client.head_object(**self._address(name))["ETag"])
        return None

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        failed = f"cannot {verb} {self.location}/{name}"
        try:
            yield
        except ClientError as error:
            code = _code(error)
            fix = _LASTING.get(code, _RATE if code.startswith("SlowDown") else _SERVER)
            raise StorageError(f"{failed} ({code}): {fix}", lasting=code in _LASTING) from None
        except (NoCredentialsError, PartialCredentialsError):
            raise StorageError(f"{failed} (no credentials): {_KEYS}", lasting=True) from None
        # ValueError is boto3's word for a malformed endpoint or region.
        except (ValueError, ParamValidationError, ProfileNotFound, ConfigParseError) as error:
            cause = " ".join(str(error).split())
            raise StorageError(f"{failed} ({cause}): mend the S3 settings", lasting=True) from None
        except (BotoCoreError, OSError, HTTPError) as error:  # boto3 lets a TLS error in a download through
            raise StorageError(f"{failed} ({error}): {_SERVER}") from None


def _retry_throttled(request: Callable[..., _T], *arguments: object, **fields: object) -> _T:
    """Repeats a request that the server asks to send more slowly, after random and growing pauses.

    boto3's own retries would wait as long for a server that is down, and would not ask a guard again.
    """
    deadline, longest = time.monotonic() + _THROTTLED_SECONDS, 0.2
    while True:
        try:
            return request(*arguments, **fields)
        except ClientError as error:
            if _code(error) not in _THROTTLED or time.monotonic() > deadline:
                raise
        time.sleep(_chance.uniform(0, longest))
        longest = min(2 * longest, 4)


@contextlib.contextmanager
def _ignoring(*codes: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if _code(error) not in codes:
            raise


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", "unknown error"))
