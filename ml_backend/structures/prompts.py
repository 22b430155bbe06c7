"""Clicks, strokes and boxes for one object. Coordinates are (x, y) in image pixels, from the top-left corner."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import shapely
from shapely import Geometry

from ml_backend.errors import InputError, TooLargeError
from ml_backend.structures.boxes import Box

MAX_PROMPTS = 256
MAX_STROKE_POINTS = 20_000


class ClickType(IntEnum):
    """The value is both the dense prompt channel and the token type."""

    EXTREME = 0
    CONTOUR = 1
    POSITIVE = 2
    NEGATIVE = 3


@dataclass(frozen=True)
class Click:
    click_type: ClickType
    x: float
    y: float

    @property
    def points(self) -> tuple[tuple[float, float], ...]:
        return ((self.x, self.y),)


@dataclass(frozen=True)
class Stroke:
    """A POSITIVE or NEGATIVE brush stroke along the polyline `points`, `width` pixels wide."""

    click_type: ClickType
    points: tuple[tuple[float, float], ...]
    width: float

    def to_core_polygon(self) -> Geometry:
        """Return the central half of the stroke's width. The outer half may cross the object's boundary."""
        centerline = _to_line_string(self).simplify(self.width / 16)
        return centerline.buffer(max(self.width / 4, 0.5), quad_segs=2)


Prompt = Click | Stroke | Box
PromptSequence = tuple[Prompt, ...]
"""All prompts of one object, oldest first."""


def defines_bounding_box(prompt: Prompt) -> bool:
    """Return whether `prompt` is a box or an extreme click."""
    return isinstance(prompt, Box) or prompt.click_type == ClickType.EXTREME


def prompt_to_geometry(prompt: Prompt) -> Geometry:
    if isinstance(prompt, Box):
        return prompt.to_polygon()
    return prompt.to_core_polygon() if isinstance(prompt, Stroke) else shapely.Point(prompt.x, prompt.y)


def is_negative(prompt: Prompt) -> bool:
    return not isinstance(prompt, Box) and prompt.click_type == ClickType.NEGATIVE


def has_foreground_prompt(prompts: PromptSequence) -> bool:
    """Return whether at least one prompt is not negative."""
    return not all(map(is_negative, prompts))


def compute_prompt_box(prompts: PromptSequence) -> Box:
    """Return the bounding box of the non-negative prompts, of which there must be one. A click covers one pixel."""
    return Box.from_points(
        (x + offset, y + offset)
        for prompt in prompts
        if not is_negative(prompt)
        for offset in ((0,) if isinstance(prompt, Box) else (-0.5, 0.5))
        for x, y in prompt.points
    )


def validate_prompt_count(prompt_count: int) -> None:
    if prompt_count > MAX_PROMPTS:
        raise TooLargeError(f"An object takes at most {MAX_PROMPTS} clicks and strokes, got {prompt_count}.")


def validate_prompts(prompts: PromptSequence, width: int, height: int) -> None:
    """Raise InputError unless `prompts` are valid for an image of `width` x `height` pixels."""
    if not prompts:
        raise InputError("There is no prompt. Provide four extreme clicks, a box or a positive click.")
    validate_prompt_count(len(prompts))
    point_count = sum(len(prompt.points) for prompt in prompts)
    if point_count > MAX_STROKE_POINTS:
        raise TooLargeError(f"An object's strokes take at most {MAX_STROKE_POINTS:,} points, got {point_count:,}.")
    extreme_count = sum(isinstance(prompt, Click) and prompt.click_type == ClickType.EXTREME for prompt in prompts)
    if extreme_count not in (0, 4):
        raise InputError(f"An object takes four extreme clicks, not {extreme_count}.")
    for prompt in prompts:
        for x, y in prompt.points:
            if not (0 <= x <= width and 0 <= y <= height):
                raise InputError(f"The point ({x:g}, {y:g}) is outside the {width} x {height} image.")
        if isinstance(prompt, Box) and min(prompt.width, prompt.height) <= 0:
            raise InputError(
                "box must be (left, top, right, bottom) with right > left and bottom > top, "
                f"got ({prompt.left:g}, {prompt.top:g}, {prompt.right:g}, {prompt.bottom:g})."
            )
        if isinstance(prompt, Stroke) and not (prompt.points and 0 < prompt.width < math.inf):
            raise InputError(
                "A stroke needs at least one point and a finite width above 0, "
                f"got {len(prompt.points)} points and width {prompt.width}."
            )


def sample_stroke_points(stroke: Stroke, count: int) -> np.ndarray:
    """Return `count` points evenly spaced along the stroke, as float64 (count, 2) image coordinates."""
    fractions = (np.arange(count) + 0.5) / count
    return shapely.get_coordinates(shapely.line_interpolate_point(_to_line_string(stroke), fractions, normalized=True))


def _to_line_string(stroke: Stroke) -> shapely.LineString:
    # The last point is repeated, because a LineString needs two points and a stroke may have one.
    return shapely.LineString(stroke.points + stroke.points[-1:])
