// An image resampled to the case's slices, with its own window and level.

import { fetchWithSignIn } from "./api_client.js";

const VOXEL_TYPES = { uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, float32: Float32Array };
const SAMPLE_COUNT = 20000;

export class Series {
  /** Fetches the whole stack or, with `sliceIndex`, a preview that contains only that slice.
   * `id` is a case ID, followed by a colon and the channel index for any channel but the first. */
  static async loadSeries(viewerState, id, sliceIndex = null) {
    const query = new URLSearchParams(sliceIndex === null ? {} : { slice_index: sliceIndex });
    const [seriesId, channelIndex] = id.split(":");
    if (channelIndex) query.set("channel_index", channelIndex);
    const response = await fetchWithSignIn(`/cases/${viewerState.caseId}/stacks/${seriesId}?${query}`);
    const voxels = new VOXEL_TYPES[response.headers.get("X-Voxel-Type")](await response.arrayBuffer());
    return new Series(viewerState, voxels, sliceIndex);
  }

  constructor(viewerState, voxels, previewSlice) {
    this.voxels = voxels;
    this.previewSlice = previewSlice; // null if `voxels` is the whole stack
    this.planeSize = viewerState.shape[1] * viewerState.shape[2];
    this.isColour = viewerState.is2d && voxels.length > this.planeSize; // interleaved red, green and blue
    this.resetWindow();
  }

  hasPlane(index) {
    return this.previewSlice === null || index === this.previewSlice;
  }

  /** Returns the voxels of slice `index`. A slice that a preview lacks is all zeros. */
  getPlane(index) {
    if (!this.hasPlane(index)) return (this.emptyPlane ??= new Uint8Array(this.voxels.length));
    if (this.previewSlice !== null || this.isColour) return this.voxels;
    return this.voxels.subarray(index * this.planeSize, (index + 1) * this.planeSize);
  }

  resetWindow() {
    if (this.isColour) {
      Object.assign(this, { width: 255, defaultWidth: 255, level: 127.5 });
      return;
    }
    // A golden-ratio sequence samples the volume evenly for any row length.
    const getSampleIndex = (n) => Math.floor(((n * 0.6180339887498949) % 1) * this.voxels.length);
    const sample = Float32Array.from({ length: SAMPLE_COUNT }, (_, n) => this.voxels[getSampleIndex(n)]).sort();
    const [black, white] = [0.005, 0.998].map((quantile) => sample[Math.floor(quantile * SAMPLE_COUNT)]);
    this.width = this.defaultWidth = 1.1 * (white - black) || 1;
    this.level = black + this.width / 2;
  }

  /** Adjusts the window by a drag in screen pixels: `right` increases the width, and `down` the level. */
  adjustWindow(right, down) {
    this.isWindowAdjusted = true;
    this.width = Math.max(this.width + (right * this.defaultWidth) / 400, this.defaultWidth / 100);
    this.level += (down * this.defaultWidth) / 600;
  }

  toImageData(values, width, height) {
    const imageData = new ImageData(width, height);
    const pixels = imageData.data;
    const [black, gain] = [this.level - this.width / 2, 255 / this.width];
    const [pixelStride, channelStride] = this.isColour ? [3, 1] : [1, 0];
    for (let pixel = 0; pixel < width * height; pixel++) {
      for (let channel = 0; channel < 3; channel++)
        pixels[4 * pixel + channel] = (values[pixelStride * pixel + channelStride * channel] - black) * gain;
      pixels[4 * pixel + 3] = 255;
    }
    return imageData;
  }
}
