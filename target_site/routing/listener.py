"""The DICOM listener process, which writes the instances that it receives to the spool."""

import hashlib
import logging
import ssl
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from shared.core.errors import InvalidInputError, SfadaError, TooLargeError, UnavailableError
from shared.core.filesystem import write_atomically
from shared.core.identifiers import generate_id
from shared.imaging.model.limits import check_limit
from shared.imaging.pacs.receiver import OTHER_MODALITY, ReceivedInstance, Receiver
from shared.net.dicom_senders import parse_senders
from shared.service import audit
from shared.service.jobs import notifications
from shared.service.storage.database import DatabaseUnavailableError
from shared.service.storage.disk_reserve import require_free_space
from shared.service.storage.tables import get_utc_now
from target_site.routing.activity import REJECTION_ACTION
from target_site.site import TargetSettings, TargetSite
from target_site.spool.storage import ROUTING_ACTOR, get_instance_file
from target_site.spool.tables import SpooledInstance, SpooledSeries

MAX_SERIES_INSTANCES = 10_000
# A sender retries, so each rejection is audited once per interval, and only so many distinct ones.
REJECTION_INTERVAL_SECONDS = 3600
MAX_AUDITED_REJECTIONS = 20

log = logging.getLogger(__name__)


def run_listener(site: TargetSite) -> None:
    """Accept DICOM associations until the process is terminated."""
    settings = site.settings
    receiver = create_receiver(site)
    try:
        server = receiver.create_server(settings.dicom_host, settings.dicom_port)
    except OSError as error:
        address = f"{settings.dicom_host}:{settings.dicom_port}"
        raise UnavailableError(f"The DICOM listener cannot bind {address}: {error.strerror}.") from None
    log.info("%s accepts DICOM associations on port %d", settings.dicom_ae_title, settings.dicom_port)
    server.serve_forever()


def create_receiver(site: TargetSite) -> Receiver:
    """Create the receiver that the site's settings describe, or raise `InvalidInputError`."""
    settings = site.settings
    if not (senders := parse_senders(settings.dicom_senders)):
        raise InvalidInputError(
            "The DICOM listener is disabled. Set SFADA_DICOM_SENDERS, such as MR1@192.0.2.7, to enable it."
        )
    return Receiver(settings.dicom_ae_title, senders, SpoolWriter(site), _create_ssl_context(settings))


def _create_ssl_context(settings: TargetSettings) -> ssl.SSLContext | None:
    if settings.dicom_tls_certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.dicom_tls_certificate, settings.dicom_tls_key)
        if settings.dicom_client_ca_file:
            context.load_verify_locations(settings.dicom_client_ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    except OSError as error:
        raise InvalidInputError(
            "SFADA_DICOM_TLS_CERTIFICATE, SFADA_DICOM_TLS_KEY or SFADA_DICOM_CLIENT_CA_FILE cannot be "
            f"loaded: {error}"
        ) from None
    return context


class SpoolWriter:
    """Stores instances, and sets the time at which each series counts as finished.

    Each instance marks its series as interrupted and postpones that time by `dicom_interrupted_seconds`. Only
    a finished association clears the mark and shortens it to `dicom_quiet_seconds`. An abort or a crash of
    the listener therefore needs no recovery step.
    """

    def __init__(self, site: TargetSite) -> None:
        self._site = site
        self._lock = threading.Lock()
        self._series_ids_by_association: dict[int, set[str]] = {}
        self._rejection_times: dict[str, float] = {}

    def store_instance(self, association_id: int, instance: ReceivedInstance) -> None:
        """Write the instance's file, then commit its row. If that fails, mark its series as interrupted."""
        try:
            self._write_instance(association_id, instance)
        except SfadaError, OSError:
            # An earlier association may have started the quiet period.
            query = update(SpooledSeries).filter_by(series_uid=instance.series_uid, patient=instance.patient)
            query = query.filter_by(state="receiving").values(due=self._get_deadline(), is_interrupted=True)
            with suppress(OSError, DatabaseUnavailableError), self._site.db.write() as session:
                session.execute(query)
            raise

    def _get_deadline(self) -> datetime:
        """Return the time until which an interrupted series waits for its next instance."""
        return get_utc_now() + timedelta(seconds=self._site.settings.dicom_interrupted_seconds)

    def _write_instance(self, association_id: int, instance: ReceivedInstance) -> None:
        site, sha256 = self._site, hashlib.sha256(instance.content).hexdigest()
        with site.hold_work_lock():
            series_id = self._admit_instance(instance)
            with self._lock:
                self._series_ids_by_association.setdefault(association_id, set()).add(series_id)
            # An identical copy is written too, which repairs a corrupt file.
            write_atomically(get_instance_file(site, series_id, sha256).path, instance.content)
            with site.db.write() as session:
                self._record_instance(session, series_id, instance, sha256)

    def _admit_instance(self, instance: ReceivedInstance) -> str:
        """Check the limits, and return the ID of the instance's series, which is created if necessary."""
        site, byte_count = self._site, len(instance.content)
        require_free_space(site.data, byte_count)
        query = select(SpooledSeries).filter_by(series_uid=instance.series_uid, patient=instance.patient)
        with site.db.read() as session:
            spooled_bytes = int(session.scalar(select(func.sum(SpooledSeries.byte_count))) or 0)
            if spooled_bytes + byte_count > site.settings.dicom_spool_max_gib * 2**30:
                raise TooLargeError(
                    "The spool is full. Raise SFADA_DICOM_SPOOL_MAX_GIB or lower SFADA_DICOM_RETENTION_DAYS."
                )
            if series := session.scalar(query):
                if session.get(SpooledInstance, (series.id, instance.instance_uid)) is None:
                    check_limit(series.instance_count + 1, MAX_SERIES_INSTANCES, "instances in one series")
                return series.id
        with site.db.write() as session:
            if (series := session.scalar(query)) is None:
                series = SpooledSeries(
                    id=generate_id("series"),
                    series_uid=instance.series_uid,
                    patient=instance.patient,
                    due=self._get_deadline(),
                )
                _copy_attributes(instance, series)
                session.add(series)
                audit.record_entry(session, ROUTING_ACTOR, "received series", series.id, instance.sender)
            return series.id

    def _record_instance(
        self, session: Session, series_id: str, instance: ReceivedInstance, sha256: str
    ) -> None:
        if (series := session.get(SpooledSeries, series_id)) is None:
            raise UnavailableError("Its series was deleted during the transfer.")
        row = session.get(SpooledInstance, (series_id, instance.instance_uid))
        series.last_received = get_utc_now()
        if row is None or row.sha256 != sha256:
            session.merge(
                SpooledInstance(series_id=series_id, instance_uid=instance.instance_uid, sha256=sha256)
            )
            series.instance_count += row is None
            series.byte_count += len(instance.content)  # a replaced file remains until the series expires
            series.state = "receiving"
            if instance.modality != OTHER_MODALITY:
                _copy_attributes(instance, series)
        if series.state != "complete":  # an identical copy does not reopen a complete series
            series.state, series.due, series.is_interrupted = "receiving", self._get_deadline(), True

    def end_association(self, association_id: int, is_finished: bool) -> None:
        """If `is_finished`, start the quiet period of each series that no other association is sending."""
        site = self._site
        with self._lock:
            series_ids = self._series_ids_by_association.pop(association_id, set())
            idle_ids = series_ids.difference(*self._series_ids_by_association.values())
        if not (is_finished and series_ids):
            return
        due = get_utc_now() + timedelta(seconds=site.settings.dicom_quiet_seconds)
        query = update(SpooledSeries).filter_by(state="receiving")
        with site.db.write() as session:
            # Another association may be a lost connection that this one has replaced.
            session.execute(query.where(SpooledSeries.id.in_(series_ids)).values(is_interrupted=False))
            session.execute(query.where(SpooledSeries.id.in_(idle_ids)).values(due=due))
        notifications.notify(site.data / notifications.JOB_QUEUED_FILE)

    def report_rejection(self, message: str) -> None:
        """Log `message`, and audit it so that the routing page shows it."""
        log.warning("Rejected DICOM input: %s", message)
        current_time = time.monotonic()
        with self._lock:
            self._rejection_times = {
                other_message: audit_time
                for other_message, audit_time in self._rejection_times.items()
                if current_time - audit_time < REJECTION_INTERVAL_SECONDS
            }
            if message in self._rejection_times or len(self._rejection_times) >= MAX_AUDITED_REJECTIONS:
                return
            self._rejection_times[message] = current_time
        with suppress(OSError, DatabaseUnavailableError):
            audit.record_access(self._site, ROUTING_ACTOR, REJECTION_ACTION, "site", message)


def _copy_attributes(instance: ReceivedInstance, series: SpooledSeries) -> None:
    series.study_uid, series.study_date = instance.study_uid, instance.study_date
    series.frame_of_reference, series.sender = instance.frame_of_reference, instance.sender
    series.modality, series.description = instance.modality, instance.description
    series.expected_count = instance.expected_count
