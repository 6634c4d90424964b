// Entry point of the editor page: the viewer with drawing tools, per-slice review and submission.

import { startActivityTimer } from "./activity_timer.js";
import { fetchWithSignIn, reportError, showNotice, submitForm } from "./api_client.js";
import { Autosave } from "./autosave.js";
import { ClickTool } from "./click_tool.js";
import { Controls } from "./controls.js";
import { EditHistory } from "./edit_history.js";
import { addDrawingTools } from "./tools.js";
import { Viewer, getElement } from "./viewer.js";

const viewer = new Viewer();
const { viewerState, contour, candidates } = viewer;
const controls = new Controls(viewer);
const autosave = new Autosave(viewerState);
const history = new EditHistory(viewer, autosave.editorState.slices, () => {
  autosave.recordChange();
  candidates.updatePending();
  showProgress();
  viewer.requestRedraw();
});
const requestedSlices = Object.keys(viewerState.requestedSlices).map(Number);
const requiresAllRequested = "requiresAllRequested" in getElement("#next-page-form").dataset;
const noPromptState = { manual_runs: null, clicks: [] }; // for edits that replace a whole slice
const emptySlice = { runs: contour.emptyRuns, unknown_runs: contour.emptyRuns, ...noPromptState };

let announcedConflicts = []; // the conflicting slices that the submit dialog has shown

const isSliceEmpty = (index) =>
  [history.getRuns(index), history.getUnknownRuns(index)].every((runs) =>
    runs.every((value, offset) => offset % 2 || !value),
  );
const isSliceDone = (index) =>
  history.getState(index).reviewed || (viewerState.reviewedSlices.includes(index) && !history.getState(index).runs);
const getPendingSlices = () => requestedSlices.filter((index) => !isSliceDone(index));
const formatSlices = (slices) =>
  `${slices.length > 1 ? "Slices" : "Slice"} ${slices.map((index) => index + 1).join(", ")}`;

viewer.getSliceStatus = (index) => {
  const { runs, reviewed, is_proposal } = history.getState(index);
  if (reviewed) return isSliceEmpty(index) ? ["empty", "Accepted: no tumour"] : ["accepted", "Accepted"];
  if (runs) return ["changed", `${is_proposal ? "Proposed" : "Changed"}, not accepted yet`];
  if (viewerState.reviewedSlices.includes(index)) return ["reviewed", "Reviewed earlier"];
  if (index in viewerState.requestedSlices) return ["requested", `To review (${viewerState.requestedSlices[index]})`];
  return ["", requiresAllRequested ? "Not requested" : "Not reviewed"];
};

function showProgress() {
  const doneCount = requestedSlices.length - getPendingSlices().length;
  getElement("#review-progress").textContent = requestedSlices.length
    ? `${doneCount} of ${requestedSlices.length} done`
    : `${history.acceptedSlices.length} accepted`;
}

function acceptSlice(content) {
  const { slice } = viewer;
  if (viewer.isContourHidden || !viewer.series.hasPlane(slice) || clickTool?.isBusy) return;
  history.acceptSlice(slice, content);
  getElement("#notice .info")?.parentNode.replaceChildren();
  const pendingSlices = getPendingSlices();
  const remaining =
    pendingSlices.length || slice in viewerState.requestedSlices ? pendingSlices : history.unacceptedSlices;
  if (remaining.length) viewer.focusSlice(remaining.find((index) => index > slice) ?? remaining[0]);
  else if (requestedSlices.length) openSubmitDialog();
  else viewer.setSlice(slice + 1);
}

function applyHistoryStep(stackName) {
  const slice = history.popStep(stackName);
  if (slice !== undefined) viewer.setSlice(slice);
}

function openSubmitDialog() {
  const { acceptedSlices, unacceptedSlices } = history;
  const remaining = requiresAllRequested ? getPendingSlices() : [];
  if (remaining.length || !acceptedSlices.length) {
    viewer.focusSlice(remaining[0] ?? viewer.slice);
    getElement("#submit-dialog").close();
    return showNotice(
      [remaining.length ? `${formatSlices(remaining)}: not accepted yet.` : "Accept a slice first."],
      "info",
    );
  }
  const contouredCount = acceptedSlices.filter((index) => !isSliceEmpty(index)).length;
  getElement("#summary").textContent =
    `You accepted ${acceptedSlices.length} of ${viewerState.shape[0]} slices: ${contouredCount} with a contour and ` +
    `${acceptedSlices.length - contouredCount} with no tumour. Only these are submitted.` +
    (candidates.pending.length ? ` Candidates that are not in the contour: ${candidates.pending.length}.` : "");
  getElement("#unaccepted").hidden = !unacceptedSlices.length;
  getElement("#unaccepted p").textContent = `${formatSlices(unacceptedSlices)}: changed, but not accepted.`;
  getElement("[data-command=submitEdits]").disabled = unacceptedSlices.length > 0;
  getElement("#notice").replaceChildren();
  showConflicts();
  getElement("#submit-dialog").showModal();
  autosave.saveState(); // the response lists conflicts that have arisen since the last edit
}

function showConflicts() {
  announcedConflicts = autosave.conflictingSlices;
  const usedCount = history.acceptedSlices.filter((index) => !announcedConflicts.includes(index)).length;
  getElement("#conflicts").hidden = !announcedConflicts.length;
  getElement("#conflicts").textContent = announcedConflicts.length
    ? `${formatSlices(announcedConflicts)} will not be in use${usedCount ? `; the other ${usedCount} will` : ""}. ${autosave.warning}`
    : "";
}

const hasNewConflict = (slices) => slices.some((index) => !announcedConflicts.includes(index));

/** Disables input, saves the editor state and then runs `action`, unless the save failed permanently. */
async function runAfterSave(action) {
  getElement("main").inert = true;
  try {
    await autosave.saveState();
    if (!autosave.isClosed) await action();
  } finally {
    getElement("main").inert = autosave.isClosed;
  }
}

function submitEdits() {
  getElement("#submit-dialog").close();
  return runAfterSave(async () => {
    if (hasNewConflict(autosave.conflictingSlices)) return openSubmitDialog();
    const result = await autosave.submitRevision();
    // The case page shows which version is in use.
    if (!result.in_use || hasNewConflict(result.conflicting_slices)) location.assign(`/cases/${viewerState.caseId}`);
    else await submitForm(getElement("#next-page-form"));
  });
}

function uploadContour({ target }) {
  const body = new FormData();
  body.append("contour", target.files[0]);
  target.value = "";
  getElement("#files").close();
  // The server merges the file with the saved state, so it would overwrite an edit made during the request.
  return runAfterSave(async () => {
    applyUploadPreview(await (await fetchWithSignIn(`${autosave.url}/preview`, { method: "POST", body })).json());
  });
}

/** Applies the server's preview. Slices with manual edits are changed last, as a separate undo step. */
function applyUploadPreview({ slices, unknown_slices, uploaded_slices, uploaded_labels, overwritten_slices, notes }) {
  const edits = Object.entries(slices).map(([index, runs]) => [
    Number(index),
    {
      runs,
      unknown_runs: unknown_slices[index],
      uploaded_runs: uploaded_slices[index],
      uploaded_labels: uploaded_labels[index],
    },
  ]);
  let changedCount = 0;
  for (const isOverwritten of [false, true]) {
    const step = edits.filter(([index]) => overwritten_slices.includes(index) === isOverwritten);
    changedCount += history.editSlices(Object.fromEntries(step));
  }
  viewer.focusSlice(getPendingSlices()[0] ?? history.unacceptedSlices[0] ?? viewer.slice);
  if (overwritten_slices.length) {
    notes.unshift(`${formatSlices(overwritten_slices)}: the file replaced your edits. Undo once to restore them.`);
  }
  showNotice([`The file changes ${changedCount} of the slices. Review and accept each.`, ...notes], "info");
}

function acceptCandidate() {
  const candidate = viewer.nearestCandidate;
  if (viewer.isContourHidden || !candidates.all.length) return;
  if (!candidate) return showNotice(["This slice has no candidate. Press G to go to the next one."], "info");
  const edits = candidates.mergeIntoContour(candidate);
  history.editSlices(edits);
  const indices = Object.keys(edits).map(Number);
  showNotice(
    [`Added ${candidates.formatCandidate(candidate)}. ${formatSlices(indices)}: review and accept each.`],
    "info",
  );
}

Object.assign(controls.commands, {
  acceptSlice: () => acceptSlice(),
  acceptEmptySlice: () => acceptSlice(emptySlice),
  clearSlice: () => history.editSlices({ [viewer.slice]: emptySlice }),
  copyPreviousSlice() {
    if (viewer.previousSlice !== null)
      history.editSlices({ [viewer.slice]: { runs: history.getRuns(viewer.previousSlice), ...noPromptState } });
  },
  restoreSlice: () => history.restoreSlices([viewer.slice]),
  undoEdit: () => applyHistoryStep("undo"),
  redoEdit: () => applyHistoryStep("redo"),
  openSkipDialog: () => getElement("#skip").showModal(),
  showUnaccepted() {
    getElement("#submit-dialog").close();
    viewer.focusSlice(history.unacceptedSlices[0]);
  },
  discardUnaccepted() {
    history.restoreSlices(history.unacceptedSlices);
    getElement("#submit-dialog").close();
    openSubmitDialog();
  },
  openSubmitDialog,
  submitEdits,
  acceptCandidate,
});
Object.assign(controls.keyBindings, {
  enter: ["acceptSlice"],
  a: ["acceptSlice"],
  n: ["acceptEmptySlice"],
  "ctrl+enter": ["openSubmitDialog"],
  b: ["selectTool", "brush"],
  e: ["selectTool", "eraser"],
  o: ["selectTool", "outline"],
  "[": ["resizeBrush", -1],
  "]": ["resizeBrush", 1],
  z: ["undoEdit"],
  "ctrl+z": ["undoEdit"],
  y: ["redoEdit"],
  "ctrl+y": ["redoEdit"],
  "ctrl+shift+z": ["redoEdit"],
  delete: ["clearSlice"],
  backspace: ["clearSlice"],
  c: ["copyPreviousSlice"],
  r: ["restoreSlice"],
  k: ["acceptCandidate"],
});
viewerState.colours.slice(0, 9).forEach((_, index) => (controls.keyBindings[index + 1] = ["selectLabel", index + 1]));
controls.repeatableCommands.add("resizeBrush");

viewer.tool = "brush";
addDrawingTools(viewer, controls, history);
// Only a target site has the click tool.
const clickToolData = getElement("#click-tool")?.dataset;
const clickTool = clickToolData && new ClickTool(viewer, controls, history, clickToolData.unavailableMessage);
autosave.onSaved = () => getElement("#submit-dialog").open && showConflicts();
candidates.updatePending();
showProgress();
viewer
  .openCase(history.unacceptedSlices[0] ?? getPendingSlices()[0] ?? viewer.markedSlices[0], () => {
    controls.addListeners();
    getElement("#upload").addEventListener("change", (event) => uploadContour(event).catch(reportError));
    startActivityTimer(viewer, history, autosave);
    clickTool?.preloadCase();
  })
  .catch(reportError);
