// Entry point of the read-only viewer page.

import { reportError } from "./api_client.js";
import { Controls } from "./controls.js";
import { Viewer } from "./viewer.js";

const viewer = new Viewer();
const { markedSlices } = viewer;
viewer.openCase(markedSlices[markedSlices.length >> 1], () => new Controls(viewer).addListeners()).catch(reportError);
