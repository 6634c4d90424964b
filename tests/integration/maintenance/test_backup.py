import io
import os
import shutil
import subprocess
import sys
import tracemalloc

import httpx
import pytest
from sqlalchemy import text

from sfada.client.connection import SiteError
from sfada.client.source import SourceClient
from sfada.server import launcher
from sfada.server.local_site import LocalSite, find_free_port
from shared.core.errors import ConflictError, SfadaError, UnauthenticatedError
from shared.service.auth import accounts, sessions, tokens
from shared.service.cases import records
from shared.service.maintenance.backup.create import save_backup
from shared.service.maintenance.periodic import run_periodic_maintenance
from shared.service.schemas.accounts import NewAccount
from shared.service.schemas.jobs import SearchPacs
from shared.service.storage.tables import Annotation, AuditEntry, CaseRow, Job
from source_site.publishing import partners, releases
from source_site.schemas import NewPartner
from source_site.tables import Partner, Release
from tests.support.in_process_site import (
    PASSPHRASE,
    get_rows,
    import_phantoms,
    publish_random_release,
    run_cli,
    start_publisher,
    submit_job,
)


def create_backup(site, file):
    run_cli(site.kind, "backup", file, "--data", site.data)
    return file


def restore_site(file, data, kind="source"):
    token = run_cli(kind, "restore", file, "--data", data).stdout.strip()
    site = launcher.open_site(launcher.load_settings(kind, data))
    site.token = token
    return site


def select_database(database, monkeypatch):
    monkeypatch.setenv("SFADA_DATABASE_URL", database.get("database_url", ""))


def select_all_rows(site, table):
    with site.db.read() as session:
        return session.execute(table.__table__.select().order_by(table.id)).all()


def read_files(site, *directories):
    paths = (
        path for directory in directories for path in (site.data / directory).rglob("*") if path.is_file()
    )
    return {path.relative_to(site.data): path.read_bytes() for path in paths}


def test_restore_reproduces_snapshot_of_running_site(
    create_site, create_database_settings, tmp_path, monkeypatch
):
    site = create_site("source", **create_database_settings())
    first, _ = import_phantoms(site, 2)
    publish_random_release(site)
    submit_job(site, SearchPacs())
    password = accounts.create_account(site, "admin", NewAccount(name="Annotator", role="annotator")).password
    cookie = sessions.create_session(site, "Annotator", password, "127.0.0.1")
    tables = CaseRow, Annotation, Release
    expected_rows, files = (
        [select_all_rows(site, table) for table in tables],
        read_files(site, "cases", "releases"),
    )
    entries = select_all_rows(site, AuditEntry)

    class ConcurrentWorkStream(io.BytesIO):
        """An output stream that imports and tries to delete a case while the backup is being written."""

        imported_cases = None

        def write(self, ciphertext):
            if self.tell() and not self.imported_cases:
                self.imported_cases = import_phantoms(site, 1, seed=1)
                with pytest.raises(ConflictError, match="backup"):
                    records.delete_patient(site, "admin", first.name)
            return super().write(ciphertext)

    save_backup(site, "admin", output := ConcurrentWorkStream(), PASSPHRASE)
    assert output.imported_cases
    (tmp_path / "backup").write_bytes(output.getvalue())

    select_database(create_database_settings(), monkeypatch)
    with restore_site(tmp_path / "backup", tmp_path / "restored") as restored_site:
        assert [select_all_rows(restored_site, table) for table in tables] == expected_rows
        assert read_files(restored_site, "cases", "releases") == files
        assert select_all_rows(restored_site, AuditEntry)[: len(entries)] == entries
        assert restored_site.public_key == site.public_key
        assert [(job.state, job.result) for job in get_rows(restored_site, Job)] == [("cancelled", None)]
        assert tokens.authenticate_token(restored_site, restored_site.token).role == "admin"
        for authenticate, secret in (
            (tokens.authenticate_token, site.token),
            (sessions.authenticate_session, cookie),
        ):
            with pytest.raises(UnauthenticatedError):
                authenticate(restored_site, secret)
        with pytest.raises(SfadaError, match="disabled"):
            sessions.create_session(restored_site, "Annotator", password, "127.0.0.1")
        run_periodic_maintenance(restored_site)
        assert import_phantoms(restored_site, 1, seed=1)[0].new
        with pytest.raises(Exception, match="append-only"), restored_site.db.write() as session:
            session.execute(text("DELETE FROM audit_entries"))


@pytest.mark.system
def test_backup_migrates_site_from_sqlite_to_postgresql(create_site, postgres, tmp_path, monkeypatch):
    site = create_site("source")
    import_phantoms(site, 1)
    file = create_backup(site, tmp_path / "backup")
    select_database({"database_url": postgres.create_database()}, monkeypatch)
    with restore_site(file, tmp_path / "restored") as restored_site:
        assert not restored_site.db.is_sqlite
        assert select_all_rows(restored_site, Annotation) == select_all_rows(site, Annotation)
        with pytest.raises(ConflictError, match="database is not empty"):
            restore_site(file, tmp_path / "third")
        assert select_all_rows(restored_site, CaseRow) == select_all_rows(site, CaseRow)


def test_restored_source_serves_no_release_until_reopened(create_site, tmp_path):
    site = create_site("source", publisher_port=find_free_port())
    kept, revoked = (
        partners.invite_partner(site, "admin", NewPartner(name=name)) for name in ("Kept", "Revoked")
    )
    served, withdrawn = (publish_random_release(site).manifest.id for _ in range(2))
    file = create_backup(site, tmp_path / "backup")
    partners.revoke_partner(site, "admin", revoked.id)
    releases.withdraw_release(site, "admin", withdrawn)

    def get_release_status(partner, release_id):
        headers = {"Authorization": f"Bearer {partner.invitation.token}"}
        url = f"{partner.invitation.url}/v1/releases/{release_id}"
        return httpx.get(url, headers=headers, trust_env=False).status_code

    with restore_site(file, tmp_path / "restored") as restored_site, start_publisher(restored_site):
        assert get_release_status(kept, served) == 503
        api = LocalSite("source", restored_site.data)
        api.start_server("--api-only")
        reopen = "source", "--url", api.url, "--token", restored_site.token, "reopen"
        try:
            with SourceClient(api.url, restored_site.token) as admin:
                admin.invite_partner(NewPartner(name="Invited while closed"))
                with pytest.raises(SiteError, match="reopen"):
                    admin.export_release(served, tmp_path)
                with pytest.raises(SfadaError, match=revoked.id):
                    run_cli(*reopen)
                with pytest.raises(SiteError, match="no partner"):
                    run_cli(*reopen, "--partner", "partner-000000000000", "--release", served)
                assert [get_release_status(partner, served) for partner in (kept, revoked)] == [503, 503]
                run_cli(*reopen, "--partner", kept.id, "--release", served)
                assert admin.export_release(served, tmp_path).exists()
        finally:
            api.stop()
        assert [
            get_release_status(kept, served),
            get_release_status(kept, withdrawn),
            get_release_status(revoked, served),
        ] == [200, 410, 401]
        assert [partner.id for partner in get_rows(restored_site, Partner) if not partner.revoked] == [
            kept.id
        ]


def test_backup_is_encrypted_and_invalid_input_restores_nothing(create_site, tmp_path):
    site = create_site("source")
    publish_random_release(site)
    file = create_backup(site, tmp_path / "backup")
    backup_bytes, restore_directory = file.read_bytes(), tmp_path / "restored"
    # gzip stores random bytes verbatim, so an unencrypted archive would contain the key.
    assert site.signing_key_file.read_bytes() not in backup_bytes
    assert b"\x1f\x8b\x08\x00" not in backup_bytes

    def restore_bytes(content, kind="source", data=restore_directory, **environment):
        (tmp_path / "candidate").write_bytes(content)
        run_cli(kind, "restore", tmp_path / "candidate", "--data", data, **environment)

    middle = len(backup_bytes) // 2
    for cause, attempt in (
        (
            "passphrase is wrong",
            lambda: restore_bytes(backup_bytes, SFADA_BACKUP_PASSPHRASE="another one, just as long"),
        ),
        (
            "damaged",
            lambda: restore_bytes(
                backup_bytes[:middle] + bytes([backup_bytes[middle] ^ 1]) + backup_bytes[middle + 1 :]
            ),
        ),
        ("truncated", lambda: restore_bytes(backup_bytes[:-1])),
        ("not an sfada backup", lambda: restore_bytes(b"")),
        ("newer sfada", lambda: restore_bytes(backup_bytes.replace(b"001\n", b"002\n", 1))),
        ("source site's backup", lambda: restore_bytes(backup_bytes, kind="target")),
        ("not empty", lambda: restore_bytes(backup_bytes, data=site.data)),
        ("exists", lambda: create_backup(site, file)),
        ("outside the data directory", lambda: create_backup(site, site.data / "backup")),
        ("20 characters", lambda: save_backup(site, "admin", io.BytesIO(), "short")),
    ):
        with pytest.raises(SfadaError, match=cause):
            attempt()
        assert not [path for path in restore_directory.rglob("*") if path.is_file()]
    restore_bytes(backup_bytes)
    assert (restore_directory / "signing.key").read_bytes() == site.signing_key_file.read_bytes()


def test_backup_with_missing_files_is_not_recorded_as_complete(create_site, tmp_path):
    site = create_site("source")
    (case,) = import_phantoms(site, 1)
    shutil.rmtree(site.data / "cases")
    with pytest.raises(SfadaError, match=case.id):
        create_backup(site, tmp_path / "backup")
    assert not list(tmp_path.glob("backup*"))
    assert "made a backup" not in [entry.action for entry in get_rows(site, AuditEntry)]


@pytest.mark.system
def test_backup_and_restore_work_through_pipe(create_site, tmp_path, monkeypatch):
    site = create_site("source")
    import_phantoms(site, 1)
    monkeypatch.setenv("SFADA_BACKUP_PASSPHRASE", PASSPHRASE)
    program = sys.executable, "-m", "sfada", "source"
    with subprocess.Popen([*program, "backup", "-", "--data", site.data], stdout=subprocess.PIPE) as backup:
        subprocess.run(
            [*program, "restore", "-", "--data", tmp_path / "restored"], stdin=backup.stdout, check=True
        )
    with launcher.open_site(launcher.load_settings("source", tmp_path / "restored")) as restored_site:
        assert read_files(restored_site, "cases") == read_files(site, "cases")


def test_inaccessible_file_fails_backup(create_site, tmp_path):
    site = create_site("target")
    # Root bypasses permissions, so a symlink loop simulates an inaccessible path.
    (site.data / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="loop"):
        create_backup(site, tmp_path / "backup")


def test_backup_and_restore_stream_large_files(create_site, tmp_path):
    site, size = create_site("target"), 32 * 2**20
    (site.data / "large").write_bytes(os.urandom(size))
    tracemalloc.start()
    try:
        restore_site(create_backup(site, tmp_path / "backup"), tmp_path / "restored", "target").__exit__()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 2
    assert (tmp_path / "restored" / "large").read_bytes() == (site.data / "large").read_bytes()


def test_newer_schema_is_rejected_in_database_and_backup(
    create_site, create_database_settings, tmp_path, monkeypatch
):
    site = create_site("target", **create_database_settings())
    with site.db.write() as session:
        session.execute(text("INSERT INTO alembic_version VALUES ('service_9999')"))
    with pytest.raises(SfadaError, match=r"service_9999.*newer sfada"):
        run_cli("target", "admin-token", "--data", site.data)
    with (tmp_path / "backup").open("wb") as file:
        save_backup(site, "admin", file, PASSPHRASE)
    select_database(create_database_settings(), monkeypatch)
    with pytest.raises(SfadaError, match=r"service_9999.*newer sfada"):
        restore_site(tmp_path / "backup", tmp_path / "restored", "target")
