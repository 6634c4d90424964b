"""A DICOM service class provider for C-ECHO and C-STORE, restricted to a list of senders."""

import io
import ipaddress
import logging
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.pdu_primitives import A_RELEASE
from pynetdicom.transport import ThreadedAssociationServer

from shared.core.errors import InvalidInputError, SfadaError
from shared.core.filesystem import is_disk_full
from shared.imaging.dicom.references import MODALITY_BY_SOP_CLASS
from shared.imaging.dicom.tags import format_iso_date, get_ascii, get_tag, get_text
from shared.imaging.files.format_detection import translate_parser_errors
from shared.imaging.pacs.dimse import VERIFICATION_SOP_CLASS, configure_socket
from shared.net.dicom_senders import Sender

MAX_ASSOCIATIONS = 8
MAX_INSTANCE_BYTES = 512 * 2**20
MAX_PDU_BYTES = 2**17
TIMEOUT_SECONDS = 60

OTHER_MODALITY = "other"
MODALITY_BY_STORAGE_CLASS = MODALITY_BY_SOP_CLASS | {
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.SpatialRegistrationStorage: "REG",
}
# Accepted but never used, so that a system that sends a whole study reports no error.
UNUSED_STORAGE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MRSpectroscopyStorage,
    uid.RawDataStorage,
    uid.BasicTextSRStorage,
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.XRayRadiationDoseSRStorage,
    uid.KeyObjectSelectionDocumentStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.SegmentationStorage,
    uid.DeformableSpatialRegistrationStorage,
    uid.RTPlanStorage,
    uid.RTDoseStorage,
    uid.RTImageStorage,
)
# In order of preference, so that a sender never compresses with loss if it can avoid it.
TRANSFER_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
)

_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_CALLING_AE_TITLE_NOT_RECOGNISED, _CALLED_AE_TITLE_NOT_RECOGNISED = 3, 7
_HEADER_KEYWORDS = (
    "SOPClassUID SOPInstanceUID StudyDate SeriesDescription PatientID StudyInstanceUID SeriesInstanceUID "
    "FrameOfReferenceUID ImagesInAcquisition NumberOfFrames"
)
_MAX_TEXT_LENGTH = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReceivedInstance:
    """One instance as a DICOM file, with the attributes that identify its series."""

    content: bytes = field(repr=False)
    sender: str  # the calling AE title
    instance_uid: str
    series_uid: str
    study_uid: str
    frame_of_reference: str
    patient: str
    modality: str  # derived from the SOP class
    description: str
    study_date: str | None
    expected_count: int | None  # ImagesInAcquisition of a single-frame MR image


class InstanceSink(Protocol):
    """The consumer of a receiver. Each association calls it from its own threads."""

    def store_instance(self, association_id: int, instance: ReceivedInstance) -> None:
        """Store `instance` durably. The sender gets a success status only if this returns."""

    def end_association(self, association_id: int, is_finished: bool) -> None:
        """Handle the end of an association. `is_finished`: it is released, and each image was stored."""

    def report_rejection(self, message: str) -> None:
        """Record why a connection or an instance was rejected. `message` has no patient data."""


def parse_instance(content: bytes, sender: str) -> ReceivedInstance:
    """Read the identifying attributes of the DICOM file `content`, or raise `InvalidInputError`."""
    with translate_parser_errors("DICOM"):
        tags = [get_tag(keyword) for keyword in _HEADER_KEYWORDS.split()]
        header = dcmread(io.BytesIO(content), stop_before_pixels=True, specific_tags=list(tags))
        for keyword in "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID":
            if not 0 < len(get_ascii(header, keyword)) <= 64:
                raise InvalidInputError(f"{keyword} is missing, or longer than 64 characters.")
        modality = MODALITY_BY_STORAGE_CLASS.get(get_ascii(header, "SOPClassUID"), OTHER_MODALITY)
        count = get_ascii(header, "ImagesInAcquisition")
        has_count = modality == "MR" and "NumberOfFrames" not in header and count.isdecimal()
        return ReceivedInstance(
            content,
            sender,
            instance_uid=get_ascii(header, "SOPInstanceUID"),
            series_uid=get_ascii(header, "SeriesInstanceUID"),
            study_uid=get_ascii(header, "StudyInstanceUID"),
            frame_of_reference=get_ascii(header, "FrameOfReferenceUID")[:_MAX_TEXT_LENGTH],
            patient=get_text(header, "PatientID")[:_MAX_TEXT_LENGTH],
            modality=modality,
            description=get_text(header, "SeriesDescription")[:_MAX_TEXT_LENGTH],
            study_date=format_iso_date(get_ascii(header, "StudyDate")),
            expected_count=int(count) if has_count and len(count) < 9 else None,
        )


class _Server(ThreadedAssociationServer):
    """Checks the address first, and runs the TLS handshake outside the accept loop, which it would block."""

    daemon_threads = True
    receiver: Receiver

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.receiver.accept_address(client_address[0])

    def finish_request(self, request: Any, client_address: Any) -> None:
        configure_socket(request, TIMEOUT_SECONDS)
        if connection := self.receiver.secure_connection(request, client_address[0]):
            super().finish_request(connection, client_address)

    def service_actions(self) -> None:
        """Skip pynetdicom's periodic full garbage collection."""


@dataclass(eq=False)
class Receiver:
    """Passes the instances that `senders` store in `ae_title` to `sink`."""

    ae_title: str
    senders: Sequence[Sender]
    sink: InstanceSink
    ssl_context: ssl.SSLContext | None = None
    _buffered_bytes: dict[Association, int] = field(default_factory=dict, init=False)
    _rejected_image_uids: dict[Association, set[str]] = field(default_factory=dict, init=False)

    def create_server(self, host: str, port: int) -> ThreadedAssociationServer:
        """Bind the address, and return a server whose `serve_forever` accepts associations."""
        entity = AE(self.ae_title)
        entity.maximum_associations, entity.maximum_pdu_size = MAX_ASSOCIATIONS, MAX_PDU_BYTES
        entity.network_timeout = TIMEOUT_SECONDS
        for sop_class in (VERIFICATION_SOP_CLASS, *MODALITY_BY_STORAGE_CLASS, *UNUSED_STORAGE_CLASSES):
            entity.add_supported_context(sop_class, list(TRANSFER_SYNTAXES))
        handlers: list[Any] = [
            (evt.EVT_REQUESTED, self._authorise_association),
            (evt.EVT_DATA_RECV, self._enforce_size_limit),
            (evt.EVT_C_STORE, self._store_instance),
            (evt.EVT_ACSE_RECV, self._record_release),
            (evt.EVT_ABORTED, self._end_association, [False]),
            (evt.EVT_CONN_CLOSE, lambda event: self._buffered_bytes.pop(event.assoc, None)),
        ]
        server = entity.make_server((host, port), evt_handlers=handlers, server_class=_Server)
        assert isinstance(server, _Server)
        server.receiver = self
        return server

    def accept_address(self, address: str) -> bool:
        """Return whether any sender has the IP address `address`."""
        is_listed = any(sender.has_address(address) for sender in self.senders)
        if not is_listed and not ipaddress.ip_address(address).is_loopback:  # loopback: the health check
            self.sink.report_rejection(f"The address {address} is not in SFADA_DICOM_SENDERS.")
        return is_listed

    def secure_connection(self, connection: socket.socket, address: str) -> socket.socket | None:
        """Return `connection`, wrapped in TLS if configured. Return None if the handshake fails."""
        if self.ssl_context is None:
            return connection
        try:
            return self.ssl_context.wrap_socket(connection, server_side=True)
        except OSError as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                self.sink.report_rejection(f"The TLS handshake with {address} failed: {error.reason}.")
            return None

    def _authorise_association(self, event: evt.Event) -> None:
        association = event.assoc
        request, address = association.requestor.primitive, association.requestor.address
        assert request is not None
        calling_title, called_title = request.calling_ae_title, request.called_ae_title
        if not any(item.ae_title == calling_title and item.has_address(address) for item in self.senders):
            reason = _CALLING_AE_TITLE_NOT_RECOGNISED
            message = f"{calling_title}@{address} is not in SFADA_DICOM_SENDERS."
        elif called_title != self.ae_title:
            reason = _CALLED_AE_TITLE_NOT_RECOGNISED
            message = f"{calling_title}@{address} called {called_title}, not {self.ae_title}."
        else:
            association.network_timeout_response = "A-RELEASE"
            return
        association.acse.send_reject(1, 1, reason)  # permanent, by the service user
        self.sink.report_rejection(message)
        association.kill()

    def _enforce_size_limit(self, event: evt.Event) -> None:
        previous_count = self._buffered_bytes.get(event.assoc, 0)
        self._buffered_bytes[event.assoc] = byte_count = previous_count + len(event.data)
        if previous_count <= MAX_INSTANCE_BYTES < byte_count:
            title = event.assoc.requestor.ae_title
            self.sink.report_rejection(f"{title} sent an instance of over {MAX_INSTANCE_BYTES:,} bytes.")
            event.assoc.abort()

    def _store_instance(self, event: evt.Event) -> int:
        # An instance's last PDU can both exceed the limit and complete the request.
        if len(content := event.encoded_dataset()) > MAX_INSTANCE_BYTES:
            event.assoc.abort()
            return _OUT_OF_RESOURCES
        self._buffered_bytes[event.assoc] = 0
        request = event.request
        assert isinstance(request, C_STORE)
        sender, instance_uid = event.assoc.requestor.ae_title, str(request.AffectedSOPInstanceUID)
        rejected_uids = self._rejected_image_uids.setdefault(event.assoc, set())
        rejected_uids.discard(instance_uid)
        try:
            self.sink.store_instance(id(event.assoc), parse_instance(content, sender))
        except Exception as error:
            if event.request.AffectedSOPClassUID in MODALITY_BY_SOP_CLASS:
                rejected_uids.add(instance_uid)
            if isinstance(error, SfadaError):
                cause = str(error)
            else:
                log.exception("An instance could not be stored")
                cause = "The disk is full." if is_disk_full(error) else "The listener's log has the cause."
            self.sink.report_rejection(f"An instance from {sender} was not stored. {cause}")
            is_malformed = isinstance(error, InvalidInputError)
            return _CANNOT_UNDERSTAND if is_malformed else _OUT_OF_RESOURCES
        return _SUCCESS

    def _record_release(self, event: evt.Event) -> None:
        """End the association before the release response, so that a confirmed release survives a crash."""
        if isinstance(event.primitive, A_RELEASE):  # type: ignore[attr-defined]  # set per event type
            self._end_association(event, True)

    def _end_association(self, event: evt.Event, is_released: bool) -> None:
        rejected_uids = self._rejected_image_uids.pop(event.assoc, None)
        self.sink.end_association(id(event.assoc), is_released and not rejected_uids)
