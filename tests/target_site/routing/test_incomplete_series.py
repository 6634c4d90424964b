"""A series whose transfer did not finish is held, and is never contoured or used as the planning CT."""

from datetime import timedelta

import pytest
from sqlalchemy import update

from shared.service.storage.tables import get_utc_now
from target_site.routing.listener import SpoolWriter
from target_site.spool.tables import SpooledSeries
from tests.support.dicom_routing import (
    get_referenced_series_uid,
    make_small_ct,
    make_small_mr,
    open_association,
    store_datasets,
)


def expire_timeouts(routing):
    with routing.site.db.write() as session:
        session.execute(update(SpooledSeries).values(due=get_utc_now() - timedelta(seconds=1)))


def assert_series_is_held(routing):
    expire_timeouts(routing)
    assert routing.route() == []
    (series,) = routing.admin.list_received_series(unfinished=True)
    assert series.state == "incomplete" and "did not finish" in series.detail
    assert "sfada_series_incomplete 1.0" in routing.get_page("/metrics")
    return series


@pytest.mark.parametrize("first_resent_index", [0, 6])
def test_aborted_series_is_held_until_transfer_is_repeated(routing, first_resent_index):
    slices = make_small_mr().slices
    routing.push(slices[:6], is_released=False)
    assert_series_is_held(routing)
    assert len(routing.route(slices[first_resent_index:])) == 1


@pytest.mark.parametrize("is_resent", [True, False])
def test_held_series_with_every_slice_is_routed_when_resent_or_confirmed(routing, is_resent):
    slices = make_small_mr().slices
    routing.push(slices, is_released=False)
    series = assert_series_is_held(routing)
    if not is_resent:
        routing.admin.process_series(series.id)
    assert len(routing.route(slices if is_resent else ())) == 1


def test_aborted_series_with_declared_count_is_routed_after_timeout(routing):
    routing.push(make_small_mr(ImagesInAcquisition=8).slices, is_released=False)
    assert routing.route() == []
    expire_timeouts(routing)
    assert len(routing.route()) == 1


def test_series_is_held_if_spool_rejects_last_slices_in_later_association(routing):
    slices = make_small_mr().slices
    routing.push(slices[:6])
    routing.site.settings.dicom_spool_max_gib = 1 / 2**30
    assert routing.push(slices[6:]) == [0xA700, 0xA700]
    assert_series_is_held(routing)
    routing.site.settings.dicom_spool_max_gib = 1
    assert len(routing.route(slices[6:])) == 1


def test_series_is_held_if_its_last_slice_is_malformed(routing):
    slices = make_small_mr().slices
    del slices[-1].SeriesInstanceUID
    assert routing.push(slices)[-2:] == [0, 0xC000]
    assert_series_is_held(routing)


def test_repeated_transfer_counts_while_stale_association_is_open(routing):
    slices = make_small_mr().slices
    stale, repeated = open_association(routing.port), open_association(routing.port)
    store_datasets(stale, slices[:3])
    store_datasets(repeated, slices)
    repeated.release()
    stale.abort()
    routing.push([])
    expire_timeouts(routing)
    assert len(routing.route()) == 1


def test_release_is_committed_before_it_is_confirmed(routing, monkeypatch):
    association = open_association(routing.port)
    store_datasets(association, make_small_mr().slices)
    end_association, confirmations = SpoolWriter.end_association, []

    def record_confirmation(*arguments):
        end_association(*arguments)
        confirmations.append(association.is_released)

    monkeypatch.setattr(SpoolWriter, "end_association", record_confirmation)
    association.release()
    assert confirmations == [False]


def test_incomplete_planning_ct_is_not_replaced_by_other_ct(routing):
    routing.set_rule(planning_ct=True)
    mr = make_small_mr()
    frame = mr.first.FrameOfReferenceUID
    planning_ct, other_ct = (make_small_ct(FrameOfReferenceUID=frame) for _ in range(2))
    routing.push(planning_ct.slices[:15], is_released=False)
    expire_timeouts(routing)
    assert routing.route([*mr.slices, *other_ct.slices]) == []
    assert routing.get_run().state == "waiting" and "incomplete" in routing.get_run().detail
    series_ids = {series.series_uid: series.id for series in routing.admin.list_received_series()}
    routing.admin.delete_series(series_ids[other_ct.first.SeriesInstanceUID])
    (rtstruct,) = routing.route(planning_ct.slices[15:])
    assert get_referenced_series_uid(rtstruct) == planning_ct.first.SeriesInstanceUID
