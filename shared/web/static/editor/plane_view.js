// A canvas that displays the stack perpendicular to one axis, in radiological convention.
// Axes are 0 for slices, 1 for rows and 2 for columns. Nothing is resliced, so an oblique scan is shown as acquired.

import { traceClass } from "./marching_squares.js";

const DASH_PIXELS = 4;
const OPPOSITE_SIDES = { L: "R", R: "L", P: "A", A: "P", S: "I", I: "S" };
// Each plane's name, the patient sides along its normal, and the sides at the bottom and right of the screen.
const PLANES = [
  ["Axial", "SI", "P", "L"],
  ["Coronal", "AP", "I", "L"],
  ["Sagittal", "LR", "I", "P"],
];

export class PlaneView {
  zoom = 1;
  pan = [0, 0]; // in millimetres
  #imageCache = document.createElement("canvas");
  #cacheKey = null;

  constructor(canvas, viewerState, axis) {
    Object.assign(this, { canvas, viewerState, axis });
    const [name, , down, right] = PLANES.find((plane) => plane[1].includes(viewerState.axisCodes[axis]));
    this.name = name;
    [this.x, this.y] = [right, down].map((side) => {
      const stackAxis = [...viewerState.axisCodes].findIndex((code) => code === side || code === OPPOSITE_SIDES[side]);
      const flipped = viewerState.axisCodes[stackAxis] !== side;
      return { side, stackAxis, flipped, count: viewerState.shape[stackAxis], mm: viewerState.spacing[stackAxis] };
    });
    Object.assign(this.#imageCache, { width: this.x.count, height: this.y.count });
  }

  /** The scale, in screen pixels per millimetre. */
  get scale() {
    const { canvas, x, y } = this;
    return this.zoom * Math.min(canvas.clientWidth / (x.count * x.mm), canvas.clientHeight / (y.count * y.mm));
  }

  /** The transform from plane pixels to screen pixels. */
  get matrix() {
    const { canvas, x, y } = this;
    return new DOMMatrix()
      .translate(canvas.clientWidth / 2, canvas.clientHeight / 2)
      .scale(this.scale)
      .translate(...this.pan)
      .scale(x.mm, y.mm)
      .translate(-x.count / 2, -y.count / 2);
  }

  /** Returns the pointer position of `event`, in plane pixels. */
  getPointerPoint(event) {
    const box = this.canvas.getBoundingClientRect();
    return this.matrix.inverse().transformPoint({ x: event.clientX - box.left, y: event.clientY - box.top });
  }

  /** Returns a copy of `position` whose in-plane coordinates are those of the voxel at `point`. */
  getVoxelPosition(point, position) {
    const newPosition = [...position];
    for (const [direction, coordinate] of [
      [this.x, point.x],
      [this.y, point.y],
    ]) {
      newPosition[direction.stackAxis] = applyFlip(
        direction,
        Math.min(Math.max(Math.floor(coordinate), 0), direction.count - 1),
      );
    }
    return newPosition;
  }

  /** Multiplies the zoom by `factor`, keeping `point` fixed on the screen. */
  zoomBy(factor, point) {
    const zoom = Math.min(Math.max(this.zoom * factor, 0.5), 16);
    const fromCentre = [(point.x - this.x.count / 2) * this.x.mm, (point.y - this.y.count / 2) * this.y.mm];
    this.pan = fromCentre.map((mm, n) => ((mm + this.pan[n]) * this.zoom) / zoom - mm);
    this.zoom = zoom;
  }

  /** Draws the image and, if `overlays` is not null, its label maps. Returns the rendering context. */
  drawPlane(series, overlays, position) {
    const { canvas, matrix, x, y } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((n) => Math.round(n * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const cacheKey = [series, series.width, series.level, position[this.axis]];
    if (!this.#cacheKey?.every((part, n) => part === cacheKey[n])) {
      const imageData = series.toImageData(this.#extractPlane(series, position, Float32Array), x.count, y.count);
      this.#imageCache.getContext("2d").putImageData(imageData, 0, 0);
      this.#cacheKey = cacheKey;
    }
    const context = canvas.getContext("2d", { alpha: false });
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    const origin = matrix.transformPoint({ x: 0, y: 0 });
    context.drawImage(this.#imageCache, origin.x, origin.y, matrix.a * x.count, matrix.d * y.count);
    if (overlays) this.#drawOverlays(context, overlays, position);
    if (this.axis) this.#drawSliceIndicator(context, position[0]);
    if (!this.viewerState.is2d) this.#drawOrientationLabels(context);
    return context;
  }

  toScreenPath(path) {
    const screenPath = new Path2D();
    screenPath.addPath(path, this.matrix);
    return screenPath;
  }

  #extractPlane(stack, position, ArrayType) {
    if (this.axis === 0) return stack.getPlane(position[0]);
    const { x, y } = this;
    const planes = Array.from({ length: this.viewerState.shape[0] }, (_, index) => stack.getPlane(index));
    const [values, voxel] = [new ArrayType(x.count * y.count), [...position]];
    for (let row = 0; row < y.count; row++) {
      voxel[y.stackAxis] = applyFlip(y, row);
      for (let column = 0; column < x.count; column++) {
        voxel[x.stackAxis] = applyFlip(x, column);
        values[row * x.count + column] = planes[voxel[0]][voxel[1] * this.viewerState.shape[2] + voxel[2]];
      }
    }
    return values;
  }

  #drawOverlays(context, { contour, unknownMask, candidates }, position) {
    const extractClasses = (stack) => this.#extractPlane(stack, position, Uint8Array);
    if (this.axis === 0) this.#drawUnknownMask(context, extractClasses(unknownMask));
    this.#drawContour(context, extractClasses(contour));
    if (candidates.pending.length) this.#drawCandidates(context, extractClasses(candidates));
  }

  #drawUnknownMask(context, mask) {
    const { outline, interior } = traceClass(mask, this.x.count, this.y.count, 1);
    Object.assign(context, { fillStyle: "#c9d4de40", strokeStyle: "#c9d4de", lineWidth: 1 });
    context.fill(this.toScreenPath(interior));
    context.stroke(this.toScreenPath(outline));
  }

  #drawContour(context, classes) {
    Object.assign(context, { lineWidth: this.axis ? 1.3 : 1.8, lineCap: "round" });
    this.viewerState.colours.forEach((colour, n) => {
      const { outline, interior } = traceClass(classes, this.x.count, this.y.count, n + 1);
      Object.assign(context, { fillStyle: `rgba(${colour}, 0.13)`, strokeStyle: `rgb(${colour})` });
      context.fill(this.toScreenPath(interior));
      context.stroke(this.toScreenPath(outline));
    });
  }

  /** Draws dashed outlines. An outline consists of unjoined segments, so the dashes come from a checkered pattern. */
  #drawCandidates(context, classes) {
    this.viewerState.colours.forEach((colour, index) => {
      const tile = new OffscreenCanvas(2 * DASH_PIXELS, 2 * DASH_PIXELS);
      const tileContext = Object.assign(tile.getContext("2d"), { fillStyle: `rgb(${colour})` });
      for (const offset of [0, DASH_PIXELS]) tileContext.fillRect(offset, offset, DASH_PIXELS, DASH_PIXELS);
      Object.assign(context, { strokeStyle: context.createPattern(tile, "repeat"), lineWidth: 2 });
      context.stroke(this.toScreenPath(traceClass(classes, this.x.count, this.y.count, index + 1).outline));
    });
  }

  #drawSliceIndicator(context, slice) {
    const line = new Path2D();
    const [across, other] = this.y.stackAxis === 0 ? [this.y, this.x] : [this.x, this.y];
    for (const end of [0, other.count]) {
      const point = [end, applyFlip(across, slice) + 0.5];
      line.lineTo(...(across === this.y ? point : point.reverse()));
    }
    Object.assign(context, { strokeStyle: "#6cbcf0b0", lineWidth: 1 });
    context.stroke(this.toScreenPath(line));
  }

  #drawOrientationLabels(context) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const [size, margin] = this.axis ? [12, 11] : [18, 17];
    Object.assign(context, {
      font: `600 ${size}px system-ui, sans-serif`,
      textAlign: "center",
      textBaseline: "middle",
    });
    Object.assign(context, { fillStyle: "#f0d9a0", strokeStyle: "black", lineWidth: 3 });
    for (const letter of [
      [OPPOSITE_SIDES[this.x.side], margin, height / 2],
      [this.x.side, width - margin, height / 2],
      [OPPOSITE_SIDES[this.y.side], width / 2, margin],
      [this.y.side, width / 2, height - margin],
    ]) {
      context.strokeText(...letter);
      context.fillText(...letter);
    }
    Object.assign(context, { fillStyle: "#8e9cab", textAlign: "left" });
    if (this.axis) context.fillText(this.name, 8, 14);
  }
}

const applyFlip = (direction, index) => (direction.flipped ? direction.count - 1 - index : index);
