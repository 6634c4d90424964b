"""Editor latency over 100 Mbit/s, from the click on a worklist item to the first slice and to all slices."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from sfada.demo.phantoms import write_phantoms
from shared.service.schemas.jobs import ImportDirectory
from source_site.schemas import NewPartner, TrainRequest
from target_site.schemas import Pull, Select
from tests.support.accounts import add_account
from tests.support.browser_actions import launch_chromium, sign_in, wait_for_case
from tests.support.running_site import TRAINING_STEPS, RunningSite, start_site, write_small_phantoms

BYTES_PER_SECOND, LATENCY_MS = 100e6 / 8, 2
MARK_TIME_FUNCTION = "name => performance.timeOrigin + performance.getEntriesByName(name)[0].startTime"


@contextmanager
def start_target_with_queue(
    directory: Path, case_sizes: Sequence[tuple[int, int]], step_count: int = TRAINING_STEPS
) -> Iterator[RunningSite]:
    """Yield a target whose worklist has a phantom of each (side, slice count), in `root`/SIDE."""
    with (
        start_site("source", directory / "source", threads=None) as source,
        start_site("target", directory / "target", threads=None) as target,
    ):
        write_small_phantoms(source.root / "cohort", "source", 8)
        source.run_job(ImportDirectory(folder="cohort"))
        source.admin.publish_release(
            source.run_job(TrainRequest(steps=step_count))["release_id"],
            distinct_patients=True,
            override=True,
        )
        target.admin.connect_source(source.admin.invite_partner(NewPartner(name="Target")).invitation)
        target.run_job(Pull())
        source.site.stop()
        for size, slice_count in case_sizes:
            write_phantoms(target.root / str(size), "target", 1, 0, 0, size, slice_count)
            target.run_job(ImportDirectory(folder=str(size)))
        target.run_job(Select(share=1))
        target.wait_for_jobs()
        yield target


def limit_bandwidth(page: Page) -> None:
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    throughputs = dict.fromkeys(("downloadThroughput", "uploadThroughput"), BYTES_PER_SECOND)
    session.send("Network.emulateNetworkConditions", {"offline": False, "latency": LATENCY_MS, **throughputs})


def measure_open_seconds(page: Page, url: str, item_id: str) -> list[float]:
    """Return the seconds until the first slice is drawn, and until every slice has loaded."""
    page.goto(f"{url}/worklist")
    button = page.locator(f"form[action='/worklist/{item_id}/open'] button")
    clicked_at = button.evaluate("button => (setTimeout(() => button.click()), Date.now())")
    wait_for_case(page)
    return [
        (page.evaluate(MARK_TIME_FUNCTION, name) - clicked_at) / 1000 for name in ("first slice", "case open")
    ]


def measure_3d_view_seconds(page: Page) -> float:
    start_time = time.perf_counter()
    page.keyboard.press("v")
    page.wait_for_selector("#volume[aria-busy=false]", timeout=120_000)
    page.locator("#volume canvas").screenshot(timeout=120_000)
    return time.perf_counter() - start_time


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--slices", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--steps", type=int, default=300, help="an untrained model's drafts are not typical")
    options = parser.parse_args(arguments)
    with (
        tempfile.TemporaryDirectory() as directory,
        start_target_with_queue(Path(directory), [(options.side, options.slices)], options.steps) as target,
        sync_playwright() as playwright,
        launch_chromium(playwright) as browser,
    ):
        (item,) = target.admin.list_queue_items()
        # The editor's own preload would otherwise import PyTorch during the measurements.
        target.admin.request("POST", f"/cases/{item.case_id}/prompts/preload")
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        sign_in(page, target, add_account(target, "Clinician"))
        limit_bandwidth(page)
        cold_seconds, *warm_durations = (
            measure_open_seconds(page, target.site.url, item.id) for _ in range(options.repeats + 1)
        )
        for index, name in enumerate(("first slice", "all slices")):
            median_seconds = statistics.median(durations[index] for durations in warm_durations)
            print(
                f"{options.side}x{options.side}x{options.slices}, {name}: {cold_seconds[index]:.2f} s with "
                f"an empty browser cache, then a median of {median_seconds:.2f} s"
            )
        print(f"The 3D view takes {measure_3d_view_seconds(page):.1f} s")


if __name__ == "__main__":
    main()
