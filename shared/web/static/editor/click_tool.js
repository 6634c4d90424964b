// The click tool: clicks inside and outside a structure, a box, and propagation of a slice through its lesion.
// The site's click model returns proposals, which become ordinary undoable edits.

import { reportError, sendJson, showNotice } from "./api_client.js";
import { getElement } from "./viewer.js";

const CLICK_TOOLS = ["clickIn", "clickOut"];
const MIN_BOX_SCREEN_PIXELS = 8; // a shorter drag is a click
const MAX_CLICK_COUNT = 100; // the server's limit for one label on one slice
const MARKER_RADIUS = 5;

export class ClickTool {
  #pendingCount = 0;
  #lastPrompt = Promise.resolve();
  #boxCorners = null;

  /** `unavailableMessage` is empty if the site has a click model. */
  constructor(viewer, controls, history, unavailableMessage) {
    Object.assign(this, { viewer, history, unavailableMessage });
    this.url = `/v1/cases/${viewer.viewerState.caseId}/prompts`;
    for (const tool of CLICK_TOOLS) controls.dragHandlers[tool] = (event) => this.#beginGesture(event);
    const { selectTool } = controls.commands;
    Object.assign(controls.commands, {
      selectTool: (tool) => (!CLICK_TOOLS.includes(tool) || this.#requireModel()) && selectTool(tool),
      propagateLesion: () => this.#requireModel() && this.#propagateLesion(),
      unlockSlice: () => this.#isLocked(viewer.slice) && history.unlockSlice(viewer.slice),
    });
    Object.assign(controls.keyBindings, {
      i: ["selectTool", "clickIn"],
      u: ["selectTool", "clickOut"],
      t: ["propagateLesion"],
      l: ["unlockSlice"],
    });
    const drawOtherTool = viewer.drawTool;
    viewer.drawTool = (context) => {
      drawOtherTool(context);
      this.#drawPrompts(context);
    };
    if (!unavailableMessage) viewer.tool = "clickIn";
  }

  get isBusy() {
    return this.#pendingCount > 0;
  }

  /** Makes the site load the model and the image. Errors are ignored, because the first click reports them. */
  preloadCase() {
    if (!this.unavailableMessage) fetch(`${this.url}/preload`, { method: "POST" }).catch(() => {});
  }

  #requireModel() {
    if (this.unavailableMessage) showNotice([this.unavailableMessage], "info");
    return !this.unavailableMessage;
  }

  /** Returns whether the slice is accepted, or was reviewed earlier and is unchanged. */
  #isLocked(index) {
    const { reviewed, runs } = this.history.getState(index);
    return reviewed || (!runs && this.viewer.viewerState.reviewedSlices.includes(index));
  }

  /** Returns {row, column} of the pixel at `point`, clamped to the slice. */
  #getPixel(point) {
    const [, row, column] = this.viewer.mainView.getVoxelPosition(point, this.viewer.position);
    return { row, column };
  }

  #isInsideSlice({ x, y }) {
    const [, rowCount, columnCount] = this.viewer.viewerState.shape;
    return x >= 0 && y >= 0 && x < columnCount && y < rowCount;
  }

  #beginGesture(startEvent) {
    const { mainView, slice, label, tool } = this.viewer;
    const start = mainView.getPointerPoint(startEvent);
    const isPositive = tool === "clickIn" && !startEvent.shiftKey;
    return {
      move: (event) => {
        const offsets = [event.clientX - startEvent.clientX, event.clientY - startEvent.clientY];
        const isBox = isPositive && offsets.every((offset) => Math.abs(offset) >= MIN_BOX_SCREEN_PIXELS);
        this.#boxCorners = isBox ? [start, mainView.getPointerPoint(event)] : null;
      },
      end: () => {
        const corners = this.#boxCorners?.map((corner) => this.#getPixel(corner));
        this.#boxCorners = null;
        this.viewer.requestRedraw(false);
        if (corners) this.#applyBox(slice, label, corners);
        else if (this.#isInsideSlice(start))
          this.#applyClick(slice, { ...this.#getPixel(start), label, is_positive: isPositive });
      },
    };
  }

  #applyClick(slice, click) {
    this.#enqueuePrompt(() => {
      const clicks = [...this.history.getState(slice).clicks, click].slice(-MAX_CLICK_COUNT);
      const labelClicks = clicks.filter(({ label }) => label === click.label).map(({ label, ...point }) => point);
      return this.#editSlice("click", slice, { label: click.label, clicks: labelClicks }, clicks);
    });
  }

  #applyBox(slice, label, corners) {
    const [[top, bottom], [left, right]] = ["row", "column"].map((axis) =>
      corners.map((corner) => corner[axis]).sort((a, b) => a - b),
    );
    this.#enqueuePrompt(() =>
      this.#editSlice("box", slice, { label, top, left, bottom, right }, this.history.getState(slice).clicks),
    );
  }

  async #editSlice(kind, slice, prompt, clicks) {
    const { history } = this;
    if (this.#isLocked(slice))
      return showNotice(["This slice is accepted, so clicks do not change it. Press L to unlock it."], "info");
    const context = { runs: history.getRuns(slice), protected_runs: history.getState(slice).manual_runs };
    const slices = await this.#sendPrompt(kind, { slice_index: slice, ...context, ...prompt });
    history.addClick(slice);
    if (history.editSlices({ [slice]: { runs: slices[slice], clicks } })) getElement("#notice").replaceChildren();
    else showNotice([`The ${kind} did not change the contour.`], "info");
  }

  #propagateLesion() {
    const { viewer, history } = this;
    const { slice, pointer } = viewer;
    const pointerPixel = pointer && this.#isInsideSlice(pointer) ? this.#getPixel(pointer) : null;
    const selectedLabel = viewer.label;
    this.#enqueuePrompt(async () => {
      const [sliceCount, , columnCount] = viewer.viewerState.shape;
      const getClass = (pixel) => (pixel ? viewer.contour.getPlane(slice)[pixel.row * columnCount + pixel.column] : 0);
      const label = getClass(pointerPixel) || selectedLabel;
      const seed = [pointerPixel, ...history.getState(slice).clicks.toReversed()].find((p) => getClass(p) === label);
      const indices = [...Array(sliceCount).keys()];
      const isFixed = (index) =>
        this.#isLocked(index) || (history.getState(index).runs && !history.getState(index).is_proposal);
      const slices = await this.#sendPrompt("propagation", {
        slice_index: slice,
        label,
        seed: seed ? { row: seed.row, column: seed.column } : null,
        slices: Object.fromEntries(indices.map((index) => [index, history.getRuns(index)])),
        fixed_slices: indices.filter(isFixed),
      });
      const edits = Object.entries(slices).map(([index, runs]) => [index, { runs, is_proposal: true }]);
      const changedCount = history.editSlices(Object.fromEntries(edits));
      const message = changedCount
        ? `Proposed changes on ${changedCount} of the other slices. They count as reviewed only if you accept them.`
        : "The propagation did not change any slice.";
      showNotice([message], "info");
    });
  }

  /** Returns the proposed runs by slice index. Throws if the contour was edited during the request. */
  async #sendPrompt(kind, prompt) {
    const { changeCount } = this.history;
    const { slices } = await sendJson("POST", `${this.url}/${kind}`, prompt);
    if (this.history.changeCount !== changeCount || getElement("main").inert)
      throw new Error(`The contour changed before the ${kind} was answered, so the ${kind} was not applied.`);
    return slices;
  }

  /** Runs prompts one at a time, so that each starts from the result of the previous one. */
  #enqueuePrompt(runPrompt) {
    const addPending = (count) => {
      this.#pendingCount += count;
      getElement("#slice").ariaBusy = String(this.isBusy);
    };
    addPending(1);
    this.#lastPrompt = this.#lastPrompt
      .then(runPrompt)
      .catch(reportError)
      .finally(() => addPending(-1));
  }

  #drawPrompts(context) {
    const { mainView, slice, isContourHidden } = this.viewer;
    const { clicks, reviewed } = this.history.getState(slice);
    const path = new Path2D();
    if (this.#boxCorners) {
      const [start, end] = this.#boxCorners.map((corner) => mainView.matrix.transformPoint(corner));
      path.rect(start.x, start.y, end.x - start.x, end.y - start.y);
    }
    for (const { row, column, is_positive } of isContourHidden || reviewed ? [] : clicks) {
      const { x, y } = mainView.matrix.transformPoint({ x: column + 0.5, y: row + 0.5 });
      path.moveTo(x - MARKER_RADIUS, y);
      path.lineTo(x + MARKER_RADIUS, y);
      if (!is_positive) continue;
      path.moveTo(x, y - MARKER_RADIUS);
      path.lineTo(x, y + MARKER_RADIUS);
    }
    context.setLineDash([]);
    Object.assign(context, { strokeStyle: "black", lineWidth: 3.5 }).stroke(path);
    Object.assign(context, { strokeStyle: "white", lineWidth: 1.5 }).stroke(path);
  }
}
