// The brush, eraser and filled-outline tools. A stroke changes only the slice on which it began.

import { decodeRuns, encodeRuns } from "./label_map.js";
import { rasterisePolygon, rasteriseSegment } from "./rasterise.js";
import { getElement } from "./viewer.js";

export function addDrawingTools(viewer, controls, history) {
  const { mainView } = viewer;
  const sizeInput = getElement("#brush-size");
  let outline = null;

  const setBrushSize = (millimetres) => {
    sizeInput.value = millimetres;
    sessionStorage.brush = sizeInput.value;
    getElement("#brush-size-value").value = `${sizeInput.value} ${sizeInput.dataset.unit}`;
    viewer.requestRedraw(false);
  };
  setBrushSize(sessionStorage.brush ?? sizeInput.value);
  sizeInput.addEventListener("input", () => setBrushSize(sizeInput.value));
  sizeInput.addEventListener("pointerup", () => sizeInput.blur());
  controls.commands.resizeBrush = (step) => setBrushSize(sizeInput.valueAsNumber + step);

  function beginStroke(event) {
    const { slice, label } = viewer;
    const plane = viewer.contour.setRuns(slice, history.getRuns(slice));
    const isErasing = viewer.tool === "eraser" || event.shiftKey;
    const manualMask = decodeRuns(history.getState(slice).manual_runs ?? [], plane.length);
    history.changeCount++; // a pending click must not replace `plane` during the stroke
    return {
      setPixel(pixel) {
        plane[pixel] = isErasing ? 0 : label;
        manualMask[pixel] = 1;
      },
      end: () => history.editSlices({ [slice]: { runs: encodeRuns(plane), manual_runs: encodeRuns(manualMask) } }),
    };
  }

  controls.dragHandlers.brush = controls.dragHandlers.eraser = (startEvent) => {
    const { setPixel, end } = beginStroke(startEvent);
    let from = mainView.getPointerPoint(startEvent);
    const move = (event) => {
      const to = mainView.getPointerPoint(event);
      rasteriseSegment(mainView, from, to, sizeInput.value / 2, setPixel);
      from = to;
    };
    move(startEvent);
    return { move, end };
  };

  controls.dragHandlers.outline = (startEvent) => {
    const { setPixel, end } = beginStroke(startEvent);
    outline = [mainView.getPointerPoint(startEvent)];
    return {
      move: (event) => outline.push(mainView.getPointerPoint(event)),
      end() {
        rasterisePolygon(mainView, outline, setPixel);
        outline = null;
        end();
        viewer.requestRedraw();
      },
    };
  };

  viewer.drawTool = (context) => {
    const { pointer } = viewer;
    const path = new Path2D();
    outline?.forEach((point) => path.lineTo(point.x, point.y));
    if (pointer && ["brush", "eraser"].includes(viewer.tool)) {
      path.ellipse(
        pointer.x,
        pointer.y,
        sizeInput.value / 2 / mainView.x.mm,
        sizeInput.value / 2 / mainView.y.mm,
        0,
        0,
        2 * Math.PI,
      );
    }
    // The brush cursor is white, to distinguish it from a small contour.
    const colour = outline ? `rgb(${viewer.viewerState.colours[viewer.label - 1]})` : "white";
    Object.assign(context, { strokeStyle: colour, lineWidth: outline ? 1.8 : 1, lineJoin: "round" });
    context.setLineDash(viewer.tool === "eraser" ? [3, 3] : []);
    context.stroke(mainView.toScreenPath(path));
  };
}
