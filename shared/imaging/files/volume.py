"""The format-independent content of a volume file, and size-limited reading of headers and voxels."""

import io
import math
import zlib
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shared.core.errors import InvalidInputError
from shared.imaging.model.grid import Grid
from shared.imaging.model.limits import MAX_HEADER_BYTES, check_limit, check_voxel_count

_CHUNK_BYTES = 2**20


@dataclass(eq=False)
class Volume:
    """The voxel layers, grid and header text of one volume file."""

    layers: NDArray[Any]  # (layers, z, y, x)
    grid: Grid
    comment: str = ""  # the header's free text, which contains the provenance tag
    fields: dict[str, str] = field(default_factory=dict)  # NRRD key/value pairs
    notes: tuple[str, ...] = ()  # for the import report

    @property
    def voxels(self) -> NDArray[Any]:
        """The (z, y, x) voxels of the only layer. Raises `InvalidInputError` if there are several layers."""
        if len(self.layers) != 1:
            raise InvalidInputError(
                f"The file holds {len(self.layers)} volumes or channels. Save the one you mean as a 3D file. "
                'If they are sequences of one image, name them under "channel_names" in a dataset.json.'
            )
        return np.asarray(self.layers[0])


class Inflater(io.RawIOBase):
    """A reader that decompresses a zlib, gzip or raw deflate stream incrementally."""

    def __init__(self, source: IO[bytes], wbits: int = zlib.MAX_WBITS | 32) -> None:
        self._source, self._decompressor = source, zlib.decompressobj(wbits)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._source.read(_CHUNK_BYTES)
            if data := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed:
                raise EOFError
        return 0


def read_header_line(stream: IO[bytes]) -> str | None:
    """Return the next line of a text header, or None at the end of `stream`."""
    line = stream.readline(MAX_HEADER_BYTES + 1)
    check_limit(stream.tell(), MAX_HEADER_BYTES, "bytes of header")
    return line.decode(errors="replace").rstrip("\r\n") if line else None


def read_voxels(stream: Any, dtype: np.dtype[Any], sizes: list[int]) -> NDArray[Any]:
    """Read an array of shape `sizes[::-1]` from `stream`, in native byte order, after checking its size."""
    if dtype.kind not in "iuf":
        raise InvalidInputError("The voxels are colours or complex numbers. Save one real value per voxel.")
    if min(sizes) < 1:
        raise InvalidInputError("The header gives an axis size of less than 1 voxel.")
    check_voxel_count(sizes)
    voxels = np.empty(math.prod(sizes), dtype)
    remaining = voxels.view(np.uint8).data
    while remaining:
        count = stream.readinto(remaining[:_CHUNK_BYTES])
        if not count:
            raise EOFError
        remaining = remaining[count:]
    stream.read(1)  # a compressed stream verifies its checksum on reaching its end
    if not dtype.isnative:
        voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder("="))
    return voxels.reshape(sizes[::-1])
