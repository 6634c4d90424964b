"""The listener's allowlist, TLS and limits, and the spool's retention and deletion."""

import gc
import socket
import ssl
from datetime import timedelta

import pytest
from sqlalchemy import update

from shared.core.errors import InvalidInputError, PacsError
from shared.imaging.pacs import receiver
from shared.net.transport import create_client_ssl_context
from shared.service.maintenance.orphan_cleanup import delete_orphaned_files
from shared.service.maintenance.verification import verify_site
from shared.service.storage.tables import get_utc_now
from target_site.routing.destinations import create_destination_client
from target_site.routing.listener import create_receiver
from target_site.site import TargetSettings
from target_site.spool.schemas import Destination
from target_site.spool.storage import delete_expired_series
from target_site.spool.tables import SpooledSeries
from tests.support.dicom_routing import (
    RecordingDestination,
    make_small_ct,
    make_small_mr,
    open_association,
    start_listener,
    store_datasets,
)
from tests.support.in_process_site import CertificateAuthority, get_rows
from tests.support.system.processes import wait_until

# pynetdicom leaves a socket to the garbage collector if its connection has failed.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(autouse=True)
def collect_unclosed_sockets():
    yield
    gc.collect()


def list_spooled_files(site):
    return list((site.data / "spool").rglob("*.dcm"))


def test_listener_is_disabled_by_default(create_site):
    with pytest.raises(InvalidInputError, match="SFADA_DICOM_SENDERS"):
        create_receiver(create_site("target"))


@pytest.mark.parametrize("senders", ["MR1", "MR1@scanner", "@192.0.2.1", "A" * 17 + "@192.0.2.1"])
def test_malformed_senders_are_rejected(tmp_path, senders):
    with pytest.raises(InvalidInputError, match="dicom_senders"):
        TargetSettings.from_directory(tmp_path, dicom_senders=senders)


def test_only_listed_title_at_its_own_address_is_accepted(routing):
    routing.site.settings.dicom_senders = "SCANNER@127.0.0.0/8, OTHER@192.0.2.1"
    with start_listener(routing.site) as port:
        association = open_association(port)
        assert association.send_c_echo().Status == 0
        association.release()
        assert open_association(port, "OTHER").is_rejected
        assert open_association(port, called_ae_title="ARCHIVE").is_rejected
    wait_until(lambda: "called ARCHIVE, not SFADA" in routing.get_page("/routing"), 10)
    assert "OTHER@127.0.0.1 is not in" in routing.get_page("/routing")

    routing.site.settings.dicom_senders = "SCANNER@192.0.2.1"
    with (
        start_listener(routing.site) as port,
        socket.create_connection(("127.0.0.1", port), 10) as connection,
    ):
        assert connection.recv(1) == b""


def test_tls_listener_requires_client_certificate_and_survives_idle_connection(routing, tmp_path):
    settings = routing.site.settings
    certificate, key = CertificateAuthority().issue_certificate("localhost", tmp_path)
    settings.dicom_tls_certificate, settings.dicom_tls_key = certificate, key
    settings.dicom_client_ca_file = certificate
    context = create_client_ssl_context(ca_file=certificate)
    with start_listener(routing.site) as port, socket.create_connection(("127.0.0.1", port)):
        assert not open_association(port).is_established
        assert not open_association(port, tls_args=(context, "localhost")).is_established
        context.load_cert_chain(certificate, key)
        association = open_association(port, tls_args=(context, "localhost"))
        assert store_datasets(association, make_small_mr().slices[:1]) == [0]
        assert len(list_spooled_files(routing.site)) == 1
        association.release()


def test_tls_destination_must_have_trusted_certificate(routing, tmp_path):
    certificate, key = CertificateAuthority().issue_certificate("localhost", tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    with RecordingDestination(context) as server:
        destination = Destination(
            protocol="c-store", host="localhost", port=server.port, ae_title="PLANNING", tls=True
        )
        with pytest.raises(PacsError, match="not trusted"):
            create_destination_client(routing.site, destination).check_connection()
        routing.site.settings.dicom_destination_ca_file = certificate
        create_destination_client(routing.site, destination).check_connection()


def test_instances_beyond_limits_or_without_uid_get_failure_status(routing, monkeypatch):
    slices = make_small_mr().slices
    del slices[0].SeriesInstanceUID
    routing.site.settings.dicom_spool_max_gib = 4000 / 2**30
    assert routing.push(slices[:3]) == [0xC000, 0, 0xA700]
    assert "The spool is full" in routing.get_page("/routing")
    routing.site.settings.dicom_spool_max_gib = 1
    monkeypatch.setattr(receiver, "MAX_INSTANCE_BYTES", 2000)
    assert routing.push(slices[3:4]) == [None]
    assert len(list_spooled_files(routing.site)) == 1


def test_release_does_not_complete_series_that_another_association_sends(routing):
    slices = make_small_mr().slices
    first, second = open_association(routing.port), open_association(routing.port)
    store_datasets(first, slices[:4])
    store_datasets(second, slices[4:6])
    first.release()
    routing.run_jobs()
    assert next(routing.admin.list_received_series()).state == "receiving"
    store_datasets(second, slices[6:])
    second.release()
    assert len(routing.route()) == 1


def test_patient_deletion_removes_spooled_series_with_or_without_case(routing):
    site = routing.site
    routing.route(make_small_mr(PatientID="ROUTED").slices + make_small_ct(PatientID="ROUTED").slices)
    routing.route(make_small_ct(PatientID="UNROUTED").slices[:2] + make_small_ct(PatientID="KEPT").slices[:3])
    assert len(routing.admin.delete_patient("ROUTED").cases) == 1
    assert routing.admin.delete_patient("UNROUTED").cases == []
    assert len(list_spooled_files(site)) == 3
    assert list(routing.admin.list_deliveries()) == []
    assert not [path for path in site.data.rglob("*") if path.is_file() and b"ROUTED" in path.read_bytes()]


def test_spool_is_verified_cleaned_and_expired(routing):
    site = routing.site
    slices = make_small_mr().slices
    routing.route(slices)
    (orphan := site.data / "spool" / "series-0123456789ab").mkdir()
    delete_orphaned_files(site)
    assert not orphan.exists()
    (path := list_spooled_files(site)[0]).write_bytes(b"corrupt")
    assert list(verify_site(site)) == [path]
    routing.route(slices)
    delete_expired_series(site)
    assert verify_site(site) == {} and len(list_spooled_files(site)) == 8

    with site.db.write() as session:
        session.execute(update(SpooledSeries).values(last_received=get_utc_now() - timedelta(days=15)))
    delete_expired_series(site)
    assert list_spooled_files(site) == get_rows(site, SpooledSeries) == []
    assert [delivery.state for delivery in routing.admin.list_deliveries()] == ["sent"]
