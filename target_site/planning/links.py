"""Storage of the geometry with which contours were written on a planning CT."""

from typing import cast

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.imaging.planning.link import LinkMethod, PlanningLink
from target_site.tables import PlanningLinkRow


def record_planning_link(session: Session, case_id: str, link: PlanningLink) -> None:
    """Store `link`, replacing the case's earlier link to the same CT series."""
    session.merge(
        PlanningLinkRow(
            case_id=case_id,
            ct_series_uid=link.ct_series_uid,
            ct_frame_of_reference=link.ct_frame_of_reference,
            ct_grid=link.ct_grid,
            method=link.method,
            mr_to_ct=link.mr_to_ct.tolist(),
        )
    )


def list_planning_links(session: Session, case_id: str) -> list[PlanningLink]:
    """Return the case's links, one for each planning CT."""
    return [
        PlanningLink(
            cast(LinkMethod, row.method),
            np.array(row.mr_to_ct),
            row.ct_grid,
            row.ct_series_uid,
            row.ct_frame_of_reference,
        )
        for row in session.scalars(select(PlanningLinkRow).filter_by(case_id=case_id))
    ]
