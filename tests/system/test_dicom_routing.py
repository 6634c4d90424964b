"""From DCMTK's storescu to a structure set on the planning CT in Orthanc, while processes are killed."""

import io
import itertools
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from pydicom import dcmread

from sfada.server.local_site import find_free_port
from target_site.routing import destinations, rules
from target_site.spool.schemas import Destination, Rule
from target_site.spool.tables import Delivery, RoutingRun
from tests.support import dicom_routing
from tests.support.imaging import builders
from tests.support.system import orthanc
from tests.support.system.fault_injection import KillAtCall
from tests.support.system.processes import create_multi_process_site, kill_process, wait_until

pytestmark = pytest.mark.system

TIMEOUT_SECONDS = 60
STORESCU = shutil.which("storescu", path=os.defpath)  # DCMTK's; pynetdicom installs one of the same name
LISTENER, SPOOL_WRITER = "target_site.routing.listener", "target_site.routing.listener:SpoolWriter"
DICOM_NODE = "shared.imaging.pacs.dimse:DicomNode"


class Clinic:
    """A target site whose rule sends contours on the planning CT to Orthanc, and its current patient."""

    def __init__(self, directory, stack):
        self.directory, self._stack, self._patient_numbers = directory, stack, itertools.count(1)
        self.listener_port, self.orthanc_port = find_free_port(), find_free_port()
        settings = {"dicom_senders": "SCANNER@127.0.0.1", "dicom_port": self.listener_port}
        self.target = stack.enter_context(create_multi_process_site("target", directory, **settings))
        dicom_routing.install_threshold_model(self.target.site)
        self.start_orthanc()

    def start_orthanc(self):
        self.orthanc = self._stack.enter_context(
            orthanc.start_orthanc(self.directory / "orthanc", self.orthanc_port)
        )

    def set_destination(self, **fields):
        c_store = {
            "protocol": "c-store",
            "host": "127.0.0.1",
            "port": self.orthanc_port,
            "ae_title": "ORTHANC",
        }
        destinations.set_destination(self.target.site, "admin", "planning", Destination(**fields or c_store))
        rules.set_rule(self.target.site, "admin", "head", Rule(destinations=["planning"], planning_ct=True))

    def start_listener(self, prepare=None, **settings):
        def is_listening():
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.listener_port)):
                return True

        process = self.target.start_command("listener", prepare=prepare, dicom_quiet_seconds=0, **settings)
        wait_until(is_listening, TIMEOUT_SECONDS)
        return process

    def write_patient(self, is_registered=True):
        """Write a new patient's MR and CT: small ones with a REG object, or else the head phantom."""
        number = next(self._patient_numbers)
        self.patient = f"PATIENT{number}"
        directory = self.directory / self.patient
        if is_registered:
            mr = dicom_routing.make_small_mr(number, PatientID=self.patient)
            self.ct, mr_to_ct = dicom_routing.make_small_ct(PatientID=self.patient), np.eye(4)
            mr_to_ct[:3, 3] = 10, -6, 4
            self.expected_centre = np.array([9.9, -6.1, 4])
            builders.save_dataset(
                builders.make_registration(self.ct, mr, mr_to_ct), directory / "reg" / "REG"
            )
        else:
            mr, self.ct = dicom_routing.make_head_pair(number, PatientID=self.patient)
            self.expected_centre = dicom_routing.LESION_CENTRE_ON_CT
        mr.write(directory / "mr")
        self.ct.write(directory / "ct")

    def push_patient(self):
        """Send the patient's files in one association, and return whether storescu succeeded."""
        options = ["-aet", "SCANNER", "-aec", "SFADA", "--required", "--scan-directories", "--recurse"]
        command = [STORESCU, *options, "127.0.0.1", str(self.listener_port), self.directory / self.patient]
        environment = os.environ | {"TCP_NODELAY": "1"}
        return subprocess.run(command, env=environment, timeout=TIMEOUT_SECONDS).returncode == 0

    def list_deliveries(self):
        with self.target.site.db.read() as session:
            rows = session.query(Delivery).all()
            return [delivery for delivery in rows if delivery.case.patient == self.patient]

    def download_objects(self, modality):
        datasets = (dcmread(io.BytesIO(content)) for content in self.orthanc.download_files(modality))
        return [dataset for dataset in datasets if dataset.PatientID == self.patient]

    def assert_single_delivery(self):
        """Wait until no work remains, and require one RTSTRUCT within 1 mm of the lesion on the CT."""

        def is_finished():
            runs, deliveries = self.target.list_rows(RoutingRun), self.list_deliveries()
            assert not [run.detail for run in runs if run.state == "failed"]
            return {run.state for run in runs} == {"done"} and {row.state for row in deliveries} == {"sent"}

        wait_until(is_finished, TIMEOUT_SECONDS)
        (rtstruct,) = self.download_objects("RTSTRUCT")
        assert dicom_routing.get_referenced_series_uid(rtstruct) == self.ct.first.SeriesInstanceUID
        assert np.linalg.norm(dicom_routing.compute_contour_centroid(rtstruct) - self.expected_centre) < 1
        return rtstruct


@pytest.fixture(scope="module")
def shared_clinic(tmp_path_factory):
    with ExitStack() as stack:
        yield Clinic(tmp_path_factory.mktemp("clinic"), stack)


@pytest.fixture
def clinic(shared_clinic):
    shared_clinic.set_destination()
    yield shared_clinic
    for process in shared_clinic.target.processes:
        kill_process(process)


def test_mr_and_ct_without_registration_yield_one_structure_set_and_one_reg(clinic):
    clinic.write_patient(is_registered=False)
    clinic.target.start_worker()
    clinic.start_listener()
    assert clinic.push_patient()
    assert "REVIEW THE REGISTRATION" in clinic.assert_single_delivery().StructureSetDescription
    assert len(clinic.download_objects("REG")) == 1


def test_listener_killed_before_and_after_writing_an_instance(clinic):
    clinic.write_patient()
    clinic.target.start_worker()
    for hook in (
        KillAtCall(LISTENER, "write_atomically", is_after=False, call_number=3),
        KillAtCall(LISTENER, "write_atomically", call_number=12),
        KillAtCall(SPOOL_WRITER, "store_instance", call_number=26),
    ):
        listener = clinic.start_listener(hook)
        assert not clinic.push_patient()  # so the sender repeats the transfer
        listener.join(TIMEOUT_SECONDS)
        assert listener.exitcode == -9, hook
    clinic.start_listener()
    assert clinic.push_patient()
    clinic.assert_single_delivery()


def test_listener_killed_after_acknowledging_every_instance(clinic):
    clinic.write_patient()
    hook = KillAtCall(SPOOL_WRITER, "end_association", is_after=False)
    listener = clinic.start_listener(hook, dicom_interrupted_seconds=0.1)
    clinic.push_patient()  # the release is not confirmed, so the series are held until they are sent again
    listener.join(TIMEOUT_SECONDS)
    assert listener.exitcode == -9
    clinic.target.start_worker()
    clinic.start_listener()
    assert clinic.push_patient()
    clinic.assert_single_delivery()


def test_worker_killed_at_every_stage(clinic):
    clinic.write_patient()
    clinic.start_listener()
    assert clinic.push_patient()
    for hook in (
        KillAtCall("shared.service.jobs.lifecycle", "submit_job"),
        KillAtCall("target_site.jobs.route", "import_discovery"),
        KillAtCall("target_site.jobs.route", "predict_case"),
        KillAtCall("target_site.routing.outputs", "queue_deliveries"),
        KillAtCall(DICOM_NODE, "store_instance", is_after=False),
        KillAtCall(DICOM_NODE, "store_instance"),
    ):
        assert clinic.download_objects("RTSTRUCT") == []
        worker = clinic.target.start_worker(prepare=hook)
        worker.join(TIMEOUT_SECONDS)
        assert worker.exitcode == -9, hook
    assert len(clinic.download_objects("RTSTRUCT")) == 1
    assert [delivery.state for delivery in clinic.list_deliveries()] == ["pending"]
    clinic.target.start_worker()
    clinic.assert_single_delivery()


def test_destination_killed_before_and_during_association(clinic):
    clinic.write_patient()
    clinic.start_listener()
    assert clinic.push_patient()
    pid = clinic.orthanc.process.pid
    hook = KillAtCall("pynetdicom.association:Association", "send_c_store", is_after=False, pid=pid)
    clinic.target.start_worker(prepare=hook)
    wait_until(lambda: any(row.attempt_count >= 2 for row in clinic.list_deliveries()), TIMEOUT_SECONDS)
    assert "cannot be reached" in clinic.list_deliveries()[0].error
    clinic.start_orthanc()
    clinic.assert_single_delivery()


def test_dicomweb_delivery_is_repeated_without_duplicate(clinic):
    credentials = {"username": orthanc.USERNAME, "password": orthanc.PASSWORD}
    fields = {"protocol": "dicomweb", "url": clinic.orthanc.url, **credentials}
    clinic.set_destination(**fields)
    destinations.create_destination_client(clinic.target.site, Destination(**fields)).check_connection()
    clinic.write_patient()
    clinic.start_listener()
    assert clinic.push_patient()
    worker = clinic.target.start_worker(
        prepare=KillAtCall("shared.imaging.pacs.client:Pacs", "store_instance")
    )
    worker.join(TIMEOUT_SECONDS)
    assert worker.exitcode == -9
    clinic.target.start_worker()
    clinic.assert_single_delivery()
