"""A DICOM service class user for C-STORE and C-ECHO (PS3.7)."""

import io
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pydicom import dcmread, uid
from pydicom.dataset import Dataset
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from shared.core.errors import PacsError

VERIFICATION_SOP_CLASS = uid.UID("1.2.840.10008.1.1")
_TRANSFER_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
# Most systems that already hold an instance return success, but some return this status.
_DUPLICATE_INSTANCE_STATUS = 0x0111


def configure_socket(connection: socket.socket, timeout_seconds: float) -> None:
    """Bound each read and write, which pynetdicom does not, and disable Nagle's 40 ms delay per message."""
    connection.settimeout(timeout_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)


@dataclass(frozen=True)
class DicomNode:
    """A remote application entity. With `ssl_context`, its certificate must be valid for `host`."""

    host: str
    port: int
    ae_title: str
    calling_ae_title: str
    timeout_seconds: float = 30
    ssl_context: ssl.SSLContext | None = None

    def check_connection(self) -> None:
        """Send a C-ECHO. Raise `PacsError` unless it succeeds."""
        with self._open_association(VERIFICATION_SOP_CLASS, [uid.ImplicitVRLittleEndian]) as association:
            self._check_status(association.send_c_echo())

    def store_instance(self, instance: bytes) -> None:
        """Send the encoded `instance` by C-STORE. Raise `PacsError` unless the node confirms its storage."""
        dataset = dcmread(io.BytesIO(instance))
        with self._open_association(dataset.SOPClassUID, _TRANSFER_SYNTAXES) as association:
            self._check_status(association.send_c_store(dataset))

    @contextmanager
    def _open_association(self, sop_class: uid.UID, syntaxes: Sequence[uid.UID]) -> Iterator[Association]:
        entity = AE(self.calling_ae_title)
        entity.connection_timeout = entity.acse_timeout = self.timeout_seconds
        entity.dimse_timeout = entity.network_timeout = self.timeout_seconds
        for syntax in syntaxes:
            entity.add_requested_context(sop_class, syntax)
        try:
            association = entity.associate(
                self.host,
                self.port,
                ae_title=self.ae_title,
                tls_args=(self.ssl_context, self.host) if self.ssl_context else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, self._configure_connection)],
            )
        except OSError, UnicodeError:
            raise PacsError(f"The host name {self.host} cannot be resolved.") from None
        if not association.is_established:
            raise PacsError(self._describe_association_failure(association, sop_class))
        try:
            yield association
        except RuntimeError:  # the node aborted the association before the request was sent
            raise PacsError(f"{self.ae_title} aborted the association.") from None
        finally:
            association.release()

    def _configure_connection(self, event: evt.Event) -> None:
        assert event.assoc.dul.socket and event.assoc.dul.socket.socket
        configure_socket(event.assoc.dul.socket.socket, self.timeout_seconds)

    def _describe_association_failure(self, association: Association, sop_class: uid.UID) -> str:
        if association.is_rejected:
            return (
                f"{self.ae_title} rejected the association. Check its AE title, and that it accepts the "
                f"calling AE title {self.calling_ae_title} from this address."
            )
        if association.rejected_contexts:
            return f"{self.ae_title} does not accept {sop_class.name}."
        tls_hint = ", or its TLS certificate is not trusted for that host" if self.ssl_context else ""
        return f"{self.ae_title} cannot be reached at {self.host}:{self.port}{tls_hint}."

    def _check_status(self, response: Dataset) -> None:
        if "Status" not in response:
            raise PacsError(
                f"{self.ae_title} closed the connection, or did not respond within "
                f"{self.timeout_seconds:g} seconds."
            )
        is_success = code_to_category(response.Status) in (STATUS_SUCCESS, STATUS_WARNING)
        if not is_success and response.Status != _DUPLICATE_INSTANCE_STATUS:
            raise PacsError(f"{self.ae_title} returned the failure status {response.Status:04X}H.")
