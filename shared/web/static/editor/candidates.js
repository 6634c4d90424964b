// Candidates: 3D components that post-processing removed from the model's contour.

import { encodeRuns } from "./label_map.js";

/** Yields the index of each non-zero pixel of a run-length encoded slice. */
function* iteratePixels(runs) {
  for (let run = 0, start = 0; run < runs.length; start += runs[run + 1], run += 2) {
    if (runs[run]) for (let offset = 0; offset < runs[run + 1]; offset++) yield start + offset;
  }
}

export class Candidates {
  pending = []; // those that are mostly outside the contour, largest first
  #planes = new Map();
  #lastVisitedIndex = -1;

  constructor(viewerState, contour) {
    Object.assign(this, { viewerState, contour });
    this.all = viewerState.candidates.map((candidate) => {
      const pixels = Object.entries(candidate.slices).map(([index, runs]) => [Number(index), [...iteratePixels(runs)]]);
      return { ...candidate, pixelsBySlice: new Map(pixels) };
    });
    this.updatePending();
  }

  /** Recomputes `pending`. Call it after each change of the contour. */
  updatePending() {
    this.pending = this.all.filter(({ pixelsBySlice }) => {
      let uncoveredMinusCovered = 0;
      for (const [index, pixels] of pixelsBySlice) {
        const plane = this.contour.getPlane(index);
        for (const pixel of pixels) uncoveredMinusCovered += plane[pixel] ? -1 : 1;
      }
      return uncoveredMinusCovered > 0;
    });
    this.#planes.clear();
  }

  /** Returns the class values of the pending candidates on slice `index`, in the format of `LabelMap.getPlane`. */
  getPlane(index) {
    const candidates = this.#selectOnSlice(index);
    if (!candidates.length) return this.contour.emptyPlane;
    if (!this.#planes.has(index)) {
      const plane = new Uint8Array(this.contour.emptyPlane.length);
      for (const { label, pixelsBySlice } of candidates)
        for (const pixel of pixelsBySlice.get(index)) plane[pixel] = label;
      this.#planes.set(index, plane);
    }
    return this.#planes.get(index);
  }

  /** Returns the pending candidate on slice `index` that is nearest to the pixel position `point`, if any. */
  findNearestCandidate(index, point) {
    const [, rowMm, columnMm] = this.viewerState.spacing;
    let [nearest, minDistance] = [undefined, Infinity];
    for (const candidate of this.#selectOnSlice(index)) {
      for (const pixel of candidate.pixelsBySlice.get(index)) {
        const [row, column] = this.#locatePixel(pixel);
        const distance = Math.hypot((row + 0.5 - point.y) * rowMm, (column + 0.5 - point.x) * columnMm);
        if (distance < minDistance) [nearest, minDistance] = [candidate, distance];
      }
    }
    return nearest;
  }

  /** Returns a [slice, row, column] in the next pending candidate, on its largest slice, if there is one. */
  selectNextCandidate() {
    const isUnvisited = (candidate) => this.all.indexOf(candidate) > this.#lastVisitedIndex;
    const candidate = this.pending.find(isUnvisited) ?? this.pending[0];
    if (!candidate) return undefined;
    this.#lastVisitedIndex = this.all.indexOf(candidate);
    const [[index, pixels]] = [...candidate.pixelsBySlice].toSorted(([, a], [, b]) => b.length - a.length);
    return [index, ...this.#locatePixel(pixels[pixels.length >> 1])];
  }

  /** Returns the slice edits that add `candidate` where the contour is background. */
  mergeIntoContour({ label, pixelsBySlice }) {
    const slices = {};
    for (const [index, pixels] of pixelsBySlice) {
      const plane = this.contour.getPlane(index).slice();
      for (const pixel of pixels) plane[pixel] ||= label;
      slices[index] = { runs: encodeRuns(plane) };
    }
    return slices;
  }

  formatCandidate({ label, volumeMl }) {
    const name = this.viewerState.labels[label - 1];
    return volumeMl === null ? name : `${name}, ${Number(volumeMl.toPrecision(2))} ml`;
  }

  #selectOnSlice(index) {
    return this.pending.filter(({ pixelsBySlice }) => pixelsBySlice.has(index));
  }

  #locatePixel(pixel) {
    return [Math.floor(pixel / this.viewerState.shape[2]), pixel % this.viewerState.shape[2]];
  }
}
