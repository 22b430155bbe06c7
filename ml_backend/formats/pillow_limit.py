"""A per-thread bypass of Pillow's pixel limit, for code that enforces FOURCLICK_MAX_PIXELS instead.

Pillow has no per-call limit. Setting `Image.MAX_IMAGE_PIXELS` or a warnings filter, even temporarily, would remove the
protection from the host program's other threads. The check function is therefore wrapped while a bypass is active.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

_pillow_check = Image._decompression_bomb_check
_bypassing_thread_ids: list[int] = []
_lock = threading.Lock()
_avif_lock = threading.Lock()


@contextmanager
def bypass_pillow_pixel_limit() -> Iterator[None]:
    """Skip Pillow's decompression bomb warning and error in the calling thread only. Reentrant."""
    thread_id = threading.get_ident()
    with _lock:
        _bypassing_thread_ids.append(thread_id)
        Image._decompression_bomb_check = _check_unless_bypassed
    try:
        yield
    finally:
        with _lock:
            _bypassing_thread_ids.remove(thread_id)
            if not _bypassing_thread_ids:
                Image._decompression_bomb_check = _pillow_check


def load_pixels(image: Image.Image) -> None:
    """Call `image.load()`. Use this within `bypass_pillow_pixel_limit`, which alone does not cover AVIF."""
    if image.format != "AVIF":
        image.load()
        return
    # The AVIF plugin passes MAX_IMAGE_PIXELS // 2 directly to its decoder, so the limit itself must be raised for a
    # larger image (over 44 million pixels by default). It stays finite, and is restored after this one call.
    with _avif_lock:
        original_limit, required_limit = Image.MAX_IMAGE_PIXELS, 2 * image.width * image.height
        if original_limit is not None and original_limit < required_limit:
            Image.MAX_IMAGE_PIXELS = required_limit
        try:
            image.load()
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _check_unless_bypassed(*args: Any, **kwargs: Any) -> None:
    if threading.get_ident() not in _bypassing_thread_ids:
        _pillow_check(*args, **kwargs)
