"""Label Studio's brush format: a bit-packed RLE of the values of an RGBA image, in row-major order.

Header: the number of values (32 bits), the bit width of a value minus 1 (5 bits), and four bit widths for run lengths,
each minus 1 (4 bits each).
Each run: a repeat flag (1 bit), the index of its length's bit width (2 bits), its length minus 1, and then one value
if the flag is set, or all its values otherwise.
"""

import numpy as np

from ml_backend.errors import InputError

_CHANNEL_COUNT = 4
_VALUE_BITS = 8
_LENGTH_BIT_WIDTHS = (3, 4, 8, 16)
_MAX_RUN_LENGTH = 1 << _LENGTH_BIT_WIDTHS[-1]
_ALPHA_THRESHOLD = 127


def encode_brush_rle(mask: np.ndarray) -> list[int]:
    """Encode a bool mask of shape (H, W) as a list of bytes."""
    return encode_brush_boundaries(np.flatnonzero(np.diff(mask.ravel(), prepend=False)), mask.size)


def encode_brush_boundaries(boundaries: np.ndarray, pixel_count: int) -> list[int]:
    """Encode a mask that is given by its run boundaries, as a list of bytes.

    Args:
        boundaries: (N,) ascending row-major pixel indices at which the mask value changes, starting from background.
        pixel_count: H * W.
    """
    bit_strings = [f"{_CHANNEL_COUNT * pixel_count:032b}{_VALUE_BITS - 1:05b}"]
    bit_strings += [f"{bit_width - 1:04b}" for bit_width in _LENGTH_BIT_WIDTHS]
    run_lengths = _CHANNEL_COUNT * np.diff(boundaries, prepend=0, append=pixel_count)
    for run_index, run_length in enumerate(run_lengths.tolist()):
        value = 255 * (run_index % 2)
        for start in range(0, run_length, _MAX_RUN_LENGTH):
            stored_length = min(_MAX_RUN_LENGTH, run_length - start) - 1
            width_index = 2 if stored_length < 1 << _LENGTH_BIT_WIDTHS[2] else 3
            bit_strings.append(f"1{width_index:02b}{stored_length:0{_LENGTH_BIT_WIDTHS[width_index]}b}{value:08b}")
    bits = np.frombuffer("".join(bit_strings).encode(), np.uint8) & 1
    return np.packbits(bits).tolist()


def decode_brush_rle(rle: list[int], width: int, height: int) -> np.ndarray:
    """Decode a list of bytes to a bool mask of shape (height, width), by thresholding the alpha channel."""
    try:
        return _decode_bytes(bytes(rle), width, height)
    except ValueError as error:
        raise InputError(f"A brush region's `rle` does not describe a {width} x {height} image.") from error


def _decode_bytes(packed: bytes, width: int, height: int) -> np.ndarray:
    bit_string = (np.unpackbits(np.frombuffer(packed, np.uint8)) + ord("0")).tobytes()
    position = 0

    def read_bits(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        return int(bit_string[position - bit_count : position], 2)

    value_count = read_bits(32)
    value_bits = read_bits(5) + 1
    length_bit_widths = [read_bits(4) + 1 for _ in range(4)]
    if value_count != _CHANNEL_COUNT * width * height:
        raise ValueError(f"The header specifies {value_count} values.")
    mask = np.zeros(width * height, bool)
    offset = 0
    while offset < value_count:
        is_repeated = read_bits(1)
        run_length = read_bits(length_bit_widths[read_bits(2)]) + 1
        for span in [run_length] if is_repeated else [1] * run_length:
            if read_bits(value_bits) > _ALPHA_THRESHOLD:
                # Selects the pixels whose last channel, alpha, is within the span.
                mask[offset // _CHANNEL_COUNT : (offset + span) // _CHANNEL_COUNT] = True
            offset += span
    if offset != value_count or position > len(bit_string):
        raise ValueError("The runs do not match the number of values.")
    return mask.reshape(height, width)
