// A label map: one class value per pixel of each slice. Slices are transferred run-length encoded: class, count, ...

export function encodeRuns(plane) {
  const runs = [];
  for (let start = 0, end = 1; start < plane.length; end++) {
    if (plane[end] === plane[start]) continue;
    runs.push(plane[start], end - start);
    start = end;
  }
  return runs;
}

export function decodeRuns(runs, pixelCount) {
  const plane = new Uint8Array(pixelCount);
  for (let run = 0, start = 0; run < runs.length; start += runs[run + 1], run += 2) {
    plane.fill(runs[run], start, start + runs[run + 1]);
  }
  return plane;
}

export const areRunsEqual = (a, b) => a.length === b.length && a.every((value, index) => value === b[index]);

export class LabelMap {
  #planes = new Map();

  /** `shape` is [slices, rows, columns]. `initialRuns` maps the index of each non-empty slice to its runs. */
  constructor(shape, initialRuns) {
    this.emptyRuns = [0, shape[1] * shape[2]];
    this.initialRuns = initialRuns;
    this.emptyPlane = new Uint8Array(this.emptyRuns[1]);
    for (const [index, runs] of Object.entries(initialRuns)) this.setRuns(Number(index), runs);
  }

  getInitialRuns(index) {
    return this.initialRuns[index] ?? this.emptyRuns;
  }

  getPlane(index) {
    return this.#planes.get(index) ?? this.emptyPlane;
  }

  /** Replaces slice `index` and returns its pixel array, which a stroke can modify in place. */
  setRuns(index, runs) {
    const plane = decodeRuns(runs, this.emptyPlane.length);
    this.#planes.set(index, plane);
    return plane;
  }

  /** Returns the centroid [slice, row, column] of the foreground on slice `index`, or null if it is empty. */
  computeCentroid(index, columnCount) {
    let [count, rowSum, columnSum] = [0, 0, 0];
    this.getPlane(index).forEach((value, pixel) => {
      if (!value) return;
      count++;
      rowSum += Math.floor(pixel / columnCount);
      columnSum += pixel % columnCount;
    });
    return count ? [index, Math.round(rowSum / count), Math.round(columnSum / count)] : null;
  }
}
