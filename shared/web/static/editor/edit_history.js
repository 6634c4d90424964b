// The edit state of each slice, with undo and redo. Only `acceptSlice` sets `reviewed`, and any edit clears it.

import { areRunsEqual } from "./label_map.js";

const UNEDITED_STATE = {
  runs: null,
  unknown_runs: null,
  uploaded_runs: null,
  uploaded_labels: [],
  manual_runs: null,
  clicks: [],
  is_proposal: false,
  reviewed: false,
};

export class EditHistory {
  #stacks = { undo: [], redo: [] };
  changeCount = 0; // lets an asynchronous edit detect that it is based on an outdated contour

  /**
   * `slices` maps slice indices to their saved state, and is modified in place.
   * `onChange` is called after every change except `addSeconds` and `addClick`.
   */
  constructor({ contour, unknownMask, viewerState }, slices, onChange) {
    Object.assign(this, { contour, unknownMask, version: viewerState.version, slices, onChange });
    for (const index of Object.keys(slices)) this.#updateLabelMaps(Number(index));
  }

  getState(index) {
    return { ...UNEDITED_STATE, seconds: 0, click_count: 0, ...this.slices[index] };
  }

  getRuns(index) {
    return this.getState(index).runs ?? this.contour.getInitialRuns(index);
  }

  /** Returns the run-length encoded mask of the slice's unknown voxels, which never train as background. */
  getUnknownRuns(index) {
    const { runs, unknown_runs } = this.getState(index);
    return runs ? (unknown_runs ?? this.unknownMask.emptyRuns) : this.unknownMask.getInitialRuns(index);
  }

  get acceptedSlices() {
    return Object.keys(this.slices)
      .map(Number)
      .filter((index) => this.slices[index].reviewed);
  }

  get unacceptedSlices() {
    return Object.keys(this.slices)
      .map(Number)
      .filter((index) => this.slices[index].runs && !this.slices[index].reviewed);
  }

  /**
   * Applies `edits` as one undo step, and returns the number of slices whose content changed.
   * `edits` maps slice indices to `runs` and, optionally, any other field of UNEDITED_STATE except `reviewed`.
   */
  editSlices(edits) {
    const changes = [];
    let changedCount = 0;
    for (const [index, edit] of Object.entries(edits)) {
      const { runs, unknown_runs = this.getUnknownRuns(index), uploaded_labels } = edit;
      const isEqualTo = (otherRuns, otherUnknownRuns) =>
        areRunsEqual(runs, otherRuns) && areRunsEqual(unknown_runs, otherUnknownRuns);
      // The server needs an upload's labels on every slice, including those that the upload did not change.
      const uploadFields = uploaded_labels && { uploaded_labels };
      if (isEqualTo(this.getRuns(index), this.getUnknownRuns(index))) {
        if (uploadFields) changes.push([index, uploadFields]);
        continue;
      }
      changedCount++;
      const isInitial = isEqualTo(this.contour.getInitialRuns(index), this.unknownMask.getInitialRuns(index));
      changes.push([
        index,
        isInitial ? { ...UNEDITED_STATE, ...uploadFields } : { is_proposal: false, ...edit, unknown_runs, reviewed: false },
      ]);
    }
    if (changes.length) this.#pushChanges(changes);
    return changedCount;
  }

  /** Marks slice `index` as reviewed. `content` can override its `runs` and `unknown_runs`. */
  acceptSlice(index, content = {}) {
    this.#pushChanges([
      [index, { runs: this.getRuns(index), unknown_runs: this.getUnknownRuns(index), ...content, reviewed: true }],
    ]);
  }

  /** Clears `reviewed` on slice `index`, and keeps its content. */
  unlockSlice(index) {
    this.#pushChanges([
      [index, { runs: this.getRuns(index), unknown_runs: this.getUnknownRuns(index), reviewed: false }],
    ]);
  }

  restoreSlices(indices) {
    this.#pushChanges(indices.map((index) => [index, UNEDITED_STATE]));
  }

  addSeconds(index, seconds) {
    const state = this.getState(index);
    this.slices[index] = { ...state, seconds: state.seconds + seconds };
  }

  /** Counts a click or a box. Undo does not reduce the count, because it measures effort. */
  addClick(index) {
    const state = this.getState(index);
    this.slices[index] = { ...state, click_count: state.click_count + 1 };
  }

  /** Applies the last step of the "undo" or "redo" stack. Returns the index of a slice whose content changed, if any. */
  popStep(stackName) {
    const changes = this.#stacks[stackName].pop();
    if (!changes) return undefined;
    const previousStates = this.#applyChanges(changes);
    this.#stacks[stackName === "undo" ? "redo" : "undo"].push(previousStates);
    const [index] = previousStates.find(([index, { runs }]) => runs !== this.getState(index).runs) ?? changes[0];
    return Number(index);
  }

  #pushChanges(changes) {
    this.#stacks.undo.push(this.#applyChanges(changes));
    this.#stacks.redo = [];
  }

  /** Returns the inverse of `changes`. */
  #applyChanges(changes) {
    const previousStates = changes.map(([index]) => {
      const { seconds, click_count, over_version, ...state } = this.getState(index);
      return [index, state];
    });
    for (const [index, change] of changes) {
      // Edits from before a reload hide any newer version of the slice, so they keep their `over_version`.
      const baseVersion = this.getState(index).runs ? {} : { over_version: this.version };
      this.slices[index] = { ...this.getState(index), ...baseVersion, ...change };
      this.#updateLabelMaps(Number(index));
    }
    this.changeCount++;
    this.onChange();
    return previousStates;
  }

  #updateLabelMaps(index) {
    this.contour.setRuns(index, this.getRuns(index));
    this.unknownMask.setRuns(index, this.getUnknownRuns(index));
  }
}
