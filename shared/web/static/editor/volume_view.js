// The 3D view: three orthogonal planes and a volume rendering of the current contour, drawn by NiiVue.
// It loads on demand, because without a graphics card NiiVue takes seconds to render a clinical volume.

import { getElement } from "./viewer.js";

const NIFTI_TYPES = { Uint8Array: 2, Int16Array: 4, Float32Array: 16, Uint16Array: 512 };
let scene = null;

export async function showVolume({ viewerState, series, contour, position }) {
  if (viewerState.is2d) return;
  if (series.previewSlice !== null) throw new Error("The 3D view is available when all slices have loaded.");
  const dialog = getElement("#volume");
  dialog.ariaBusy = "true";
  dialog.showModal();
  try {
    scene ??= await createScene(dialog.querySelector("canvas"));
  } catch (cause) {
    dialog.close();
    throw new Error("The 3D view needs WebGL 2 in the browser, and NiiVue at the site.", { cause });
  }
  const classes = new Uint8Array(series.voxels.length);
  for (let index = 0; index < viewerState.shape[0]; index++)
    classes.set(contour.getPlane(index), index * series.planeSize);
  const [image, overlay] = await Promise.all(
    [series.voxels, classes].map((voxels) => createVolume(viewerState, voxels)),
  );
  Object.assign(image, { cal_min: series.level - series.width / 2, cal_max: series.level + series.width / 2 });
  const getChannel = (n) => [0, ...viewerState.colours.map((colour) => colour[n])];
  const values = [...getChannel(0).keys()];
  const alphas = values.map((value) => (value ? 255 : 0));
  overlay.setColormapLabel({ R: getChannel(0), G: getChannel(1), B: getChannel(2), A: alphas, I: values });
  overlay.opacity = 0.5;
  scene.volumes = [];
  for (const volume of [image, overlay]) scene.addVolume(volume);
  const millimetres = getRasAffine(viewerState).map(
    (row) => row[3] + position.reduce((sum, coordinate, n) => sum + coordinate * row[2 - n], 0),
  );
  scene.scene.crosshairPos = scene.mm2frac(millimetres.slice(0, 3), 0, true);
  scene.drawScene();
  dialog.ariaBusy = "false";
}

async function createScene(canvas) {
  await new Promise((onload, onerror) => {
    const source = { src: "/static/vendor/niivue.umd.js", onload, onerror };
    document.head.append(Object.assign(document.createElement("script"), source));
  });
  const instance = new niivue.Niivue({
    isRadiologicalConvention: true,
    sagittalNoseLeft: true,
    multiplanarLayout: niivue.MULTIPLANAR_TYPE.GRID,
    multiplanarShowRender: niivue.SHOW_RENDER.ALWAYS,
    crosshairColor: [0.42, 0.74, 0.94, 0.7],
    crosshairWidth: 0.4,
    crosshairGap: 12,
    fontColor: [0.94, 0.85, 0.63, 1],
    dragAndDropEnabled: false,
    logLevel: "error",
  });
  return instance.attachToCanvas(canvas, false);
}

/** Returns the NIfTI affine: indices are ordered (column, row, slice), and LPS coordinates are converted to RAS. */
function getRasAffine({ affine }) {
  return affine.map(([slice, row, column, origin], n) => [column, row, slice, origin].map((mm) => (n < 2 ? -mm : mm)));
}

function createVolume(viewerState, voxels) {
  const geometry = [viewerState.shape.toReversed(), viewerState.spacing.toReversed(), getRasAffine(viewerState).flat()];
  const file = niivue.NVImage.createNiftiArray(...geometry, NIFTI_TYPES[voxels.constructor.name], voxels);
  return niivue.NVImage.new(file.buffer, "volume.nii");
}
