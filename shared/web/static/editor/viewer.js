// The display: the main view, two orthogonal views, the readout and the slice strip.

import { Candidates } from "./candidates.js";
import { LabelMap } from "./label_map.js";
import { PlaneView } from "./plane_view.js";
import { Series } from "./series.js";

export const getElement = (selector) => document.querySelector(selector);

export class Viewer {
  viewerState = JSON.parse(getElement("main").dataset.viewerState);
  contour = new LabelMap(this.viewerState.shape, this.viewerState.contour);
  unknownMask = new LabelMap(this.viewerState.shape, this.viewerState.unknownMask);
  candidates = new Candidates(this.viewerState, this.contour);
  mainView = new PlaneView(getElement("#slice"), this.viewerState, 0);
  orthogonalViews = [...document.querySelectorAll("#orthogonal-views canvas")].map(
    (canvas, index) => new PlaneView(canvas, this.viewerState, 2 - index),
  );
  position = this.viewerState.shape.map((count) => count >> 1);
  pointer = null; // in pixels of the main view's plane
  previousSlice = null;
  series = null;
  tool = "pan";
  label = 1;
  isContourHidden = false;
  #seriesCache = new Map();
  #frameRequest = null;
  #needsFullRedraw = true;

  // The editor overrides these two. `getSliceStatus` returns a slice's CSS state and its display text.
  drawTool = () => {};
  getSliceStatus = (index) => {
    if (this.viewerState.reviewedSlices.includes(index)) return ["reviewed", "Reviewed"];
    return index in this.viewerState.requestedSlices
      ? ["requested", `Marked: ${this.viewerState.requestedSlices[index]}`]
      : ["", "Not reviewed"];
  };

  get slice() {
    return this.position[0];
  }

  /** The pending candidate on this slice that is nearest to the pointer or, without one, to the position. */
  get nearestCandidate() {
    return this.candidates.findNearestCandidate(
      this.slice,
      this.pointer ?? { x: this.position[2], y: this.position[1] },
    );
  }

  /** The indices of the requested slices or, if there are none, of the slices with a contour. */
  get markedSlices() {
    const { requestedSlices, contour } = this.viewerState;
    return Object.keys(Object.keys(requestedSlices).length ? requestedSlices : contour).map(Number);
  }

  /** Displays `slice`, calls `onFirstSlice`, and resolves when the rest of the stack has loaded. */
  async openCase(slice, onFirstSlice) {
    const { shape, colours, caseId } = this.viewerState;
    for (let index = 0; index < shape[0]; index++) {
      const button = getElement("#slice-strip").appendChild(document.createElement("button"));
      Object.assign(button.dataset, { command: "focusSlice", value: index });
      button.tabIndex = -1;
      button.classList.toggle("requested", index in this.viewerState.requestedSlices);
      button.appendChild(document.createElement("span")).textContent = index + 1;
    }
    document
      .querySelectorAll(".swatch")
      .forEach((swatch, index) => (swatch.style.background = `rgb(${colours[index]})`));
    this.focusSlice(slice ?? this.slice);
    this.previousSlice = null;
    const isSingleSlice = shape[0] === 1;
    const preview = (this.series = await Series.loadSeries(this.viewerState, caseId, isSingleSlice ? null : this.slice));
    if (isSingleSlice) this.#seriesCache.set(caseId, preview);
    this.#drawViews();
    performance.mark("first slice");
    new ResizeObserver(() => this.requestRedraw()).observe(getElement("#viewport"));
    onFirstSlice();
    await this.showSeries(caseId);
    if (preview.isWindowAdjusted)
      Object.assign(this.#seriesCache.get(caseId), { width: preview.width, level: preview.level });
    this.#needsFullRedraw = true;
    this.#drawViews();
    getElement("main").ariaBusy = "false";
    performance.mark("case open");
  }

  async showSeries(id) {
    getElement("#series").value = id;
    getElement("#viewport").ariaBusy = "true";
    try {
      if (!this.#seriesCache.has(id)) this.#seriesCache.set(id, await Series.loadSeries(this.viewerState, id));
    } finally {
      // The select must match the displayed series, also after a failed load or a newer selection.
      const selectedSeries = this.#seriesCache.get(getElement("#series").value);
      this.series = selectedSeries ?? this.series;
      getElement("#series").value = [...this.#seriesCache].find(([, series]) => series === this.series)?.[0] ?? id;
      getElement("#viewport").ariaBusy = "false";
      this.requestRedraw();
    }
  }

  setPosition(position) {
    if (position[0] !== this.slice) this.previousSlice = this.slice;
    this.position = position;
    this.requestRedraw();
  }

  setSlice(slice) {
    this.setPosition(this.position.with(0, Math.min(Math.max(slice, 0), this.viewerState.shape[0] - 1)));
  }

  /** Shows `slice`, and centres the orthogonal views on its contour. */
  focusSlice(slice) {
    this.setPosition(this.contour.computeCentroid(slice, this.viewerState.shape[2]) ?? this.position.with(0, slice));
  }

  /** Schedules a redraw. If `isFull` is false, only the main view is redrawn, as after a pointer move. */
  requestRedraw(isFull = true) {
    this.#needsFullRedraw ||= isFull;
    this.#frameRequest ??= requestAnimationFrame(() => {
      this.#frameRequest = null;
      if (this.series) this.#drawViews();
    });
  }

  #drawViews() {
    const drawArguments = [this.series, this.isContourHidden ? null : this, this.position];
    this.drawTool(this.mainView.drawPlane(...drawArguments));
    if (this.candidates.all.length) this.#updateCandidateReadout();
    if (!this.#needsFullRedraw) return;
    this.#needsFullRedraw = false;
    if (this.series.previewSlice === null) for (const view of this.orthogonalViews) view.drawPlane(...drawArguments);
    this.#updateReadout();
  }

  #updateCandidateReadout() {
    const { candidates, nearestCandidate } = this;
    getElement("#candidate-count").value = candidates.pending.length;
    getElement("#candidate").textContent = nearestCandidate
      ? `Candidate: ${candidates.formatCandidate(nearestCandidate)}`
      : "";
  }

  #updateReadout() {
    const [state, statusText] = this.series.hasPlane(this.slice) ? this.getSliceStatus(this.slice) : ["", "Loading…"];
    const roundValue = (value) => Number(value.toPrecision(3));
    getElement("#slice-position").textContent = this.viewerState.is2d
      ? "2D image"
      : `${this.mainView.name} ${this.slice + 1} of ${this.viewerState.shape[0]}`;
    Object.assign(getElement("#slice-status"), { textContent: statusText }).dataset.state = state;
    getElement("#window-level").textContent = `W ${roundValue(this.series.width)} · L ${roundValue(this.series.level)}`;
    getElement("#slice").dataset.tool = this.tool;
    [...getElement("#slice-strip").children].forEach((button, index) => {
      [button.dataset.state, button.title] = this.getSliceStatus(index);
      button.classList.toggle("has-candidate", this.candidates.getPlane(index) !== this.contour.emptyPlane);
      button.ariaCurrent = index === this.slice;
    });
    const selectedValues = { selectTool: this.tool, selectLabel: String(this.label) };
    for (const button of document.querySelectorAll("[data-command=selectTool], [data-command=selectLabel]")) {
      button.ariaPressed = button.dataset.value === selectedValues[button.dataset.command];
    }
  }
}
