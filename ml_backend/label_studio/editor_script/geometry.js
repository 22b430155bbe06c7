// Plane geometry. A point is [x, y], and a polygon is an array of points.

const SAMPLE_GRID_SIZE = 16;

export function computeBounds(points) {
  const xs = points.map(([x]) => x);
  const ys = points.map(([, y]) => y);
  const [left, top, right, bottom] = [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
  return { left, top, right, bottom, longerSide: Math.max(right - left, bottom - top) };
}

export function computeDistance([x1, y1], [x2, y2]) {
  return Math.hypot(x2 - x1, y2 - y1);
}

/** Whether any of `points` is within `ratio` times the longer side of the bounding box of `shapePoints`. */
export function isNearBounds(shapePoints, points, ratio) {
  const { left, top, right, bottom, longerSide } = computeBounds(shapePoints);
  return points.some(
    ([x, y]) => Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom)) <= ratio * longerSide,
  );
}

export function containsPoint(polygon, [x, y]) {
  let isInside = false;
  polygon.forEach(([x1, y1], index) => {
    const [x2, y2] = polygon.at(index - 1);
    if (y1 > y !== y2 > y && x < x1 + ((y - y1) * (x2 - x1)) / (y2 - y1)) isInside = !isInside;
  });
  return isInside;
}

export function computeBoundaryDistance(polygon, [x, y]) {
  const distances = polygon.map(([x1, y1], index) => {
    const [x2, y2] = polygon.at(index - 1);
    const projection = ((x - x1) * (x2 - x1) + (y - y1) * (y2 - y1)) / ((x2 - x1) ** 2 + (y2 - y1) ** 2 || 1);
    const fraction = Math.min(1, Math.max(0, projection));
    return computeDistance([x, y], [x1 + fraction * (x2 - x1), y1 + fraction * (y2 - y1)]);
  });
  return Math.min(...distances);
}

/** The smallest distance from any of `points` to the polygon's area. 0 if one is inside. */
export function computeAreaDistance(polygon, points) {
  if (points.some((point) => containsPoint(polygon, point))) return 0;
  return Math.min(...points.map((point) => computeBoundaryDistance(polygon, point)));
}

/** Return a polygon with its bounds and area, for `computeIntersectionArea`. */
export function createShape(points) {
  const doubleArea = points.reduce((sum, [x1, y1], index) => {
    const [x2, y2] = points.at(index - 1);
    return sum + x1 * y2 - x2 * y1;
  }, 0);
  return { points, bounds: computeBounds(points), area: Math.abs(doubleArea) / 2 };
}

/** Estimate the common area of two shapes from a grid of points in the intersection of their bounds. */
export function computeIntersectionArea(first, second) {
  const left = Math.max(first.bounds.left, second.bounds.left);
  const top = Math.max(first.bounds.top, second.bounds.top);
  const cellWidth = (Math.min(first.bounds.right, second.bounds.right) - left) / SAMPLE_GRID_SIZE;
  const cellHeight = (Math.min(first.bounds.bottom, second.bounds.bottom) - top) / SAMPLE_GRID_SIZE;
  if (cellWidth <= 0 || cellHeight <= 0) return 0;
  let cellCount = 0;
  for (let row = 0.5; row < SAMPLE_GRID_SIZE; row++) {
    for (let column = 0.5; column < SAMPLE_GRID_SIZE; column++) {
      const point = [left + column * cellWidth, top + row * cellHeight];
      if (containsPoint(first.points, point) && containsPoint(second.points, point)) cellCount++;
    }
  }
  return cellCount * cellWidth * cellHeight;
}
