"""The second stage of a search: candidates are scored, and duplicates are suppressed.

Scores are logits, and 0 is the default threshold. The coefficients were chosen on validation images.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from ml_backend.preannotation.few_shot.mlp import sigmoid
from ml_backend.preannotation.similar.appearance import MAX_AFFINITY, MaskFeatures, compute_affinities, normalize_rows
from ml_backend.preannotation.similar.candidates import Candidates, Overlaps, compute_canvas_scale, compute_overlaps
from ml_backend.preannotation.similar.detections import DetectorEvidence
from ml_backend.preannotation.similar.proposal_search import SearchResult
from ml_backend.structures.boxes import MAX_DETECTIONS

DUPLICATE_IOU = 0.45
MAX_OCCUPIED_FRACTION = 0.6
_EXAMPLE_MATCH_IOU = 0.6
_MAX_CANVAS_CELL_COUNT = 6_000_000  # of all masks whose overlaps are computed
_MIN_LOGIT = -7
_CONTAINMENT_PENALTY = 4
_EXPANSION_COUNT = 16
_PART_CONTAINMENT, _PART_MAX_IOU, _DISJOINT_IOU = 0.75, 0.6, 0.15


@dataclass(frozen=True)
class Ranking:
    candidates: Candidates
    """By descending score."""
    scores: np.ndarray
    """(N,) from 0 to 1."""


def rank_candidates(search: SearchResult, example_count: int, evidence: DetectorEvidence) -> Ranking:
    """Return the candidates that duplicate neither a better one nor an annotated or rejected shape."""
    candidates = search.candidates
    is_new = (candidates.occupied_fractions < MAX_OCCUPIED_FRACTION) & (candidates.example_ious < DUPLICATE_IOU)
    is_new &= candidates.rejected_ious < DUPLICATE_IOU
    if not is_new.any():
        return Ranking(candidates[is_new], np.zeros(0))
    affinities = compute_affinities(candidates.features, search.examples)
    similarities = _compute_soft_maximum(affinities, np.ones(len(search.examples)), sharpness=3)
    logits = _score_masks(candidates, similarities) - 0.3 * np.log(example_count)
    penalties = _compute_negative_penalties(candidates.features, search.negatives, affinities.max(1))

    canvas_scale = compute_canvas_scale(candidates)
    rows = np.flatnonzero(is_new)[np.argsort(-logits[is_new], kind="stable")]
    cell_counts = np.exp(candidates.features.log_area[rows]) * canvas_scale**2
    rows = rows[cell_counts.cumsum() <= _MAX_CANVAS_CELL_COUNT]
    candidates, similarities, logits, penalties = candidates[rows], similarities[rows], logits[rows], penalties[rows]
    overlaps = compute_overlaps(candidates, canvas_scale)
    logits += _count_log_votes(overlaps, candidates.iou_predictions)

    # Confident results act as further examples, which matters less as the user provides more.
    expanded_similarities = _expand_query(candidates.features, overlaps, logits - penalties, similarities)
    expansion_weight = example_count**-0.25
    logits = (
        0.85 * logits
        + 0.55 * (expansion_weight * expanded_similarities + (1 - expansion_weight) * similarities)
        - _compute_hierarchy_penalties(overlaps, sigmoid(logits))
        + 0.35 * np.log(example_count)
        + 0.9
    )
    logits = evidence.fuse_logits(candidates.boxes, logits)
    # Compressing high logits lets a negative example reject even the most confident result.
    indices, logits = suppress_duplicates(overlaps, logits - 0.7 * np.maximum(logits - 2, 0) - penalties)
    return Ranking(candidates[indices], sigmoid(logits))


def suppress_duplicates(
    overlaps: Overlaps, logits: np.ndarray, max_count: int = MAX_DETECTIONS
) -> tuple[np.ndarray, np.ndarray]:
    """Run non-maximum suppression, which also lowers the logit of a mask that lies in a better one.

    Returns:
        The indices of the remaining masks by descending logit, and their logits.
    """
    remaining_logits = logits.astype(np.float64)
    indices: list[int] = []
    selected_logits = []
    while len(indices) < max_count and remaining_logits.max() > _MIN_LOGIT:
        indices.append(index := int(remaining_logits.argmax()))
        selected_logits.append(remaining_logits[index])
        entries = slice(*overlaps.ious.indptr[index : index + 2])
        is_duplicate = overlaps.ious.data[entries] > DUPLICATE_IOU
        penalties = np.where(is_duplicate, np.inf, _CONTAINMENT_PENALTY * overlaps.containments.data[entries])
        remaining_logits[overlaps.ious.indices[entries]] -= penalties
        remaining_logits[index] = -np.inf
    return np.array(indices, int), np.array(selected_logits)


def _score_masks(candidates: Candidates, similarities: np.ndarray) -> np.ndarray:
    """Return the (N,) logits that each mask is one whole object like the examples, regardless of the other masks."""
    features, tokens = candidates.features, normalize_rows(candidates.mask_tokens - candidates.mask_tokens.mean(0))
    example_tokens = tokens[candidates.example_ious > _EXAMPLE_MATCH_IOU]
    token_similarities = tokens @ normalize_rows(example_tokens.mean(0)) if len(example_tokens) else 0.2
    return (
        0.7 * similarities
        + 0.6 * features.semantic_match
        + 1.5 * token_similarities
        + 1.8 * candidates.component_ious
        - 2.5 * features.uniformity
        - 0.1 * (np.log(candidates.cell_counts) - 5) ** 2  # SAM is most reliable near 150 cells.
        - 7 * candidates.occupied_fractions
        - 0.8
    )


def _count_log_votes(overlaps: Overlaps, iou_predictions: np.ndarray) -> np.ndarray:
    """Return the (N,) log of the weighted number of similar masks. SAM finds a real object from many prompts."""
    agreements = overlaps.ious.copy()
    agreements.data = np.interp(agreements.data, (0.4, 0.9), (0, 1))
    return np.log(agreements @ iou_predictions + 0.1)


def _compute_negative_penalties(
    features: MaskFeatures, negatives: MaskFeatures, example_affinities: np.ndarray
) -> np.ndarray:
    """Return (N,) logits that grow as a mask gets closer to a negative than to any example, as in a ratio test."""
    if not len(negatives):
        return np.zeros(len(features))
    example_distances, negative_distances = (
        MAX_AFFINITY + 0.2 - affinities
        for affinities in (example_affinities, compute_affinities(features, negatives).max(1))
    )
    return 0.7 * np.log1p((example_distances / negative_distances) ** 10)


def _expand_query(features: MaskFeatures, overlaps: Overlaps, logits: np.ndarray, default: np.ndarray) -> np.ndarray:
    """Return each mask's (N,) similarity to the best other objects, or `default` to the extent that there are none."""
    indices, best_logits = suppress_duplicates(overlaps, logits, _EXPANSION_COUNT)
    if not len(indices):
        return default
    weights = sigmoid(best_logits) ** 2 * (overlaps.ious[indices].toarray().T < 0.05)
    affinities = np.column_stack([compute_affinities(features, features[indices]), default])
    return _compute_soft_maximum(affinities, np.column_stack([weights, np.full(len(logits), 0.1)]), sharpness=1)


def _compute_hierarchy_penalties(overlaps: Overlaps, probabilities: np.ndarray) -> np.ndarray:
    """Return (N,) logits that are high for a part of a probable object, and for a group of two probable objects."""
    pairs = sparse.coo_array(overlaps.containments)
    is_part = (pairs.data > _PART_CONTAINMENT) & (overlaps.ious.data < _PART_MAX_IOU)
    parents, parts = pairs.row[is_part], pairs.col[is_part]
    parent_probabilities, second_part_probabilities = np.zeros((2, len(probabilities)))
    if len(parts):
        np.maximum.at(parent_probabilities, parts, probabilities[parents])
        order = np.lexsort((-probabilities[parts], parents))
        parents, parts = parents[order], parts[order]
        best_parts = parts[np.searchsorted(parents, parents)]
        is_disjoint = overlaps.ious[best_parts, parts] < _DISJOINT_IOU
        np.maximum.at(second_part_probabilities, parents, probabilities[parts] * is_disjoint)
    return 1.4 * parent_probabilities + 2.2 * second_part_probabilities


def _compute_soft_maximum(values: np.ndarray, weights: np.ndarray, sharpness: float) -> np.ndarray:
    """Return a value between the weighted mean and the maximum of each row of (N, M) `values`."""
    return logsumexp(sharpness * values, 1, weights / weights.sum(-1, keepdims=True)) / sharpness
