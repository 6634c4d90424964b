"""The inference process's Unix socket, which carries one line of JSON in each direction per connection.

The module uses only the standard library, so that an inference process stays small until its first request.
"""

import fcntl
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from shared.core.errors import ConflictError, UnavailableError

type RequestHandler = Callable[[bytes], bytes]

SOCKET_FILE, LOCK_FILE = "inference.sock", "inference.lock"
TIMEOUT_SECONDS = 60
THREAD_COUNT = 2  # a click does not wait for one other user's propagation or image load

log = logging.getLogger(__name__)


@contextmanager
def _open_socket_address(data_directory: Path) -> Iterator[str]:
    """Yield an address of the socket that fits the limit of 107 bytes for any `data_directory`."""
    descriptor = os.open(data_directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_FILE}"
    finally:
        os.close(descriptor)


@contextmanager
def connect_to_inference(data_directory: Path) -> Iterator[socket.socket]:
    """Yield a connection to the site's inference process. Socket errors become `UnavailableError`."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _open_socket_address(data_directory) as address:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(address)
            yield connection
    except TimeoutError:
        raise UnavailableError(f"The inference process did not respond in {TIMEOUT_SECONDS} s.") from None
    except OSError:
        raise UnavailableError(
            "The inference process is not running. Try again shortly, or have `sfada target inference` "
            "started on the API's host."
        ) from None


def exchange_message(data_directory: Path, request: bytes) -> bytes:
    """Send the single-line `request` to the inference process, and return its response."""
    with connect_to_inference(data_directory) as connection, connection.makefile("rb") as reader:
        connection.sendall(request + b"\n")
        if not (response := reader.readline()).endswith(b"\n"):
            raise ConnectionResetError
        return response


def serve_requests(data_directory: Path, create_handler: Callable[[], RequestHandler]) -> None:
    """Answer requests until the process is terminated. The first request calls `create_handler`."""
    get_handler, initialisation_lock = cache(create_handler), threading.Lock()

    def answer_request(connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as reader:
                connection.settimeout(TIMEOUT_SECONDS)
                if request := reader.readline():  # a health check sends nothing
                    with initialisation_lock:
                        handler = get_handler()
                    connection.sendall(handler(request) + b"\n")
        except Exception:
            log.exception("An inference request was not answered")

    with (
        (data_directory / LOCK_FILE).open("w") as lock_file,
        socket.socket(socket.AF_UNIX) as listener,
        ThreadPoolExecutor(THREAD_COUNT) as executor,
    ):
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"An inference process is already running for {data_directory}.") from None
        (data_directory / SOCKET_FILE).unlink(missing_ok=True)
        with _open_socket_address(data_directory) as address:
            listener.bind(address)
        (data_directory / SOCKET_FILE).chmod(0o600)
        listener.listen()
        while True:
            executor.submit(answer_request, listener.accept()[0])
