"""Polygon-RNN (Castrejón et al., 2017).

A vertex is a cell of the output grid, with index `row * GRID_SIZE + column`. Polygons run clockwise on screen.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
import torch
from safetensors import safe_open
from shapely import Geometry
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d, relu
from torchvision.models.vgg import cfgs, make_layers

from ml_backend.modeling.baselines.base import BaselineNetwork
from ml_backend.modeling.baselines.config import BaselineConfig, BaselineInput
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.polygons.geometry import extract_polygons
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import Click, ClickType

VGG16 = PretrainedCheckpoint(
    "timm/vgg16.tv_in1k",
    "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
)
GRID_SIZE = 28
CELL_COUNT = GRID_SIZE * GRID_SIZE
END_TOKEN = CELL_COUNT
MAX_VERTICES = 70
_HIDDEN_DIM = 16
_NEIGHBORHOOD_RADIUS = 2  # in cells
_POOL2_END, _POOL3_END, _CONV4_END, _CONV5_END = 10, 17, 23, 30  # indices into VGG-16's layers

VertexOverride = Callable[[list[int], int], int]
"""Maps the vertices so far and the predicted next vertex (or END_TOKEN) to the one that decoding continues with."""
LstmState = list[tuple[Tensor, Tensor]]
"""The hidden state and the cell state of each layer."""


class EncoderOutput(NamedTuple):
    image_features: Tensor
    """(B, 64, GRID_SIZE, GRID_SIZE)."""
    boundary_logits: Tensor
    """(B, CELL_COUNT) float32."""
    first_vertex_logits: Tensor
    """(B, CELL_COUNT) float32."""


def _build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(8, out_channels), nn.ReLU())


class _SkipFeatures(nn.Module):
    """VGG's last block, and the fusion of four VGG levels into (B, channel_count, GRID_SIZE, GRID_SIZE)."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.backbone = make_layers(cfgs["D"])[_CONV4_END:_CONV5_END]
        self.skips = nn.ModuleList(_build_conv_block(dim, channel_count) for dim in (128, 256, 512, 512))
        self.fuse = _build_conv_block(4 * channel_count, channel_count)

    def forward(self, pool2: Tensor, pool3: Tensor, conv4: Tensor) -> Tensor:
        levels = (max_pool2d(pool2, 2), pool3, conv4, self.backbone(conv4))
        *stride8_levels, stride16 = (skip(level) for skip, level in zip(self.skips, levels, strict=True))
        return self.fuse(torch.cat([*stride8_levels, interpolate(stride16, scale_factor=2.0, mode="bilinear")], 1))


class PolygonRnn(BaselineNetwork):
    def __init__(self, config: BaselineConfig) -> None:
        super().__init__(config)
        # VGG's first four blocks are frozen, so the RNN and the first-vertex network share one pass through them.
        self.backbone = make_layers(cfgs["D"])[:_CONV4_END].requires_grad_(False)
        self.features = _SkipFeatures(128)
        self.first_vertex_features = _SkipFeatures(32)
        self.boundary_head = nn.Conv2d(32, 1, 3, padding=1)
        self.first_vertex_head = nn.Conv2d(33, 1, 3, padding=1)
        self.image_proj = nn.Conv2d(128, 64, 1)
        self.vertex_proj = nn.Conv2d(3 * 6, 64, 1)
        self.lstm = nn.ModuleList(
            nn.Conv2d(input_dim + _HIDDEN_DIM, 4 * _HIDDEN_DIM, 3, padding=1) for input_dim in (64, _HIDDEN_DIM)
        )
        self.norms = nn.ModuleList(nn.GroupNorm(4, 4 * _HIDDEN_DIM) for _ in self.lstm)
        self.next_vertex_head = nn.Sequential(_build_conv_block(_HIDDEN_DIM, 32), nn.Conv2d(32, 1, 1))
        self.end_token_head = nn.Sequential(nn.Linear(3 * _HIDDEN_DIM + 1, 32), nn.ReLU(), nn.Linear(32, 1))
        self.vertex_encodings = nn.Buffer(_build_vertex_encodings(), persistent=False)

    def load_pretrained_weights(self, checkpoint_path: Path | None) -> None:
        with safe_open(VGG16.get_verified_weights(), "pt") as file:
            for layers in (self.backbone, self.features.backbone, self.first_vertex_features.backbone):
                layers.load_state_dict({name: file.get_tensor(f"features.{name}") for name in layers.state_dict()})

    def encode_image(self, inputs: Tensor) -> EncoderOutput:
        """Encode the batch (B, 3, 224, 224) from `prepare_inputs`."""
        pool2 = self.backbone[:_POOL2_END](inputs)
        pool3 = self.backbone[_POOL2_END:_POOL3_END](pool2)
        levels = (pool2, pool3, self.backbone[_POOL3_END:](pool3))
        first_vertex_features = self.first_vertex_features(*levels)
        boundary_logits = self.boundary_head(first_vertex_features)
        first_vertex_logits = self.first_vertex_head(torch.cat([first_vertex_features, boundary_logits.sigmoid()], 1))
        image_features = self.image_proj(self.features(*levels))
        return EncoderOutput(image_features, boundary_logits.flatten(1).float(), first_vertex_logits.flatten(1).float())

    def decode_step(
        self, image_features: Tensor, vertices: Tensor, state: LstmState | None
    ) -> tuple[Tensor, LstmState]:
        """Map the int64 vertices so far (B, N) to float32 logits (B, CELL_COUNT + 1) of the next, and the new state."""
        vertex_count = vertices.shape[1]
        context_vertices = vertices[:, [-1, max(0, vertex_count - 2), 0]]  # the last two and the first
        features = relu(image_features + self.vertex_proj(self.vertex_encodings[context_vertices].flatten(1, 2)))
        if state is None:
            zeros = torch.zeros_like(features[:, :_HIDDEN_DIM])
            state = [(zeros, zeros)] * len(self.lstm)

        next_state = []
        for conv, norm, (hidden_state, cell_state) in zip(self.lstm, self.norms, state, strict=True):
            gates = norm(conv(torch.cat([features, hidden_state], 1)))
            input_gate, forget_gate, output_gate, cell_candidate = gates.chunk(4, 1)
            cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * cell_candidate.tanh()
            features = output_gate.sigmoid() * cell_state.tanh()
            next_state.append((features, cell_state))

        gather_indices = context_vertices[:, None].expand(-1, _HIDDEN_DIM, -1)
        vertex_features = features.flatten(2).gather(2, gather_indices).flatten(1)
        length_feature = torch.full_like(vertex_features[:, :1], vertex_count / 10)
        end_logit = self.end_token_head(torch.cat([vertex_features, length_feature], 1))
        return 3 * torch.cat([self.next_vertex_head(features).flatten(1), end_logit], 1).float(), next_state

    def decode_polygon(self, encoded: EncoderOutput, override_vertex: VertexOverride) -> tuple[list[int], float]:
        """Decode one object greedily. Return its vertices, and the mean probability of their neighborhoods."""
        vertices = [override_vertex([], int(encoded.first_vertex_logits.argmax()))]
        state, confidences = None, []
        while len(vertices) < MAX_VERTICES:
            vertex_batch = torch.tensor([vertices], device=self.device)
            logits, state = self.decode_step(encoded.image_features, vertex_batch, state)
            probabilities = logits[0].softmax(0).cpu().numpy()
            probabilities[vertices] = 0
            cell_probabilities = probabilities[:CELL_COUNT]
            vertex = int(cell_probabilities.argmax())
            # A vertex's probability is spread over several cells, so the end token competes with their sum.
            predicts_end = len(vertices) >= 3 and probabilities[END_TOKEN] > cell_probabilities.sum()
            closes_polygon = len(vertices) > 3 and chebyshev_distance(vertex, vertices[0]) <= 1
            vertex = override_vertex(vertices, END_TOKEN if predicts_end or closes_polygon else vertex)
            if vertex == END_TOKEN:
                break
            vertices.append(vertex)
            neighborhood = chebyshev_distance(np.arange(CELL_COUNT), vertex) <= _NEIGHBORHOOD_RADIUS
            confidences.append(cell_probabilities[neighborhood].sum())
        return vertices, float(np.mean(confidences or [0]))

    def predict_shape(self, sample: BaselineInput) -> tuple[Geometry, float]:
        """Decode a polygon. Each contour click replaces the nearest vertex, and decoding resumes from there."""
        encoded = self.encode_image(self.prepare_inputs([sample]))
        vertices, confidence = self.decode_polygon(encoded, lambda _, predicted_vertex: predicted_vertex)
        clicked_points: dict[int, tuple[float, float]] = {}
        for prompt in sample.prompts:
            if isinstance(prompt, Click) and prompt.click_type == ClickType.CONTOUR:
                (clicked_cell,) = points_to_cells(np.array(prompt.points), sample.crop)
                distances = np.linalg.norm(cells_to_points(vertices, sample.crop) - prompt.points, axis=1)
                nearest_index = int(distances.argmin())
                # A vertex that was set by an earlier click is kept, not replaced.
                prefix_length = nearest_index + (vertices[nearest_index] in clicked_points)
                prefix = list(dict.fromkeys([*vertices[:prefix_length], clicked_cell]))
                clicked_points[clicked_cell] = (prompt.x, prompt.y)
                vertices, confidence = self.decode_polygon(encoded, _create_override(prefix, list(clicked_points)))
        centers = cells_to_points(vertices, sample.crop)
        points = [clicked_points.get(vertex, center) for vertex, center in zip(vertices, centers, strict=True)]
        return points_to_shape(np.array(points)), confidence


def _create_override(prefix: list[int], clicked_cells: list[int]) -> VertexOverride:
    """Create an override that forces the vertices `prefix`, and snaps later ones to nearby unused clicks."""

    def override_vertex(vertices: list[int], predicted_vertex: int) -> int:
        if len(vertices) < len(prefix):
            return prefix[len(vertices)]
        if predicted_vertex != END_TOKEN:
            for cell in clicked_cells:
                if cell not in vertices and chebyshev_distance(cell, predicted_vertex) <= _NEIGHBORHOOD_RADIUS:
                    return cell
        return predicted_vertex

    return override_vertex


def chebyshev_distance(cells_a: np.ndarray | int, cells_b: np.ndarray | int) -> np.ndarray:
    """Return the chessboard distance between cell indices, in cells, with broadcasting."""
    return np.maximum(abs(cells_a // GRID_SIZE - cells_b // GRID_SIZE), abs(cells_a % GRID_SIZE - cells_b % GRID_SIZE))


def points_to_cells(points: np.ndarray, crop: CropRegion) -> list[int]:
    """Convert (N, 2) XY image coordinates to cell indices of the grid that covers `crop`."""
    grid_coords = (crop.normalize_coords(points) * GRID_SIZE).astype(int).clip(0, GRID_SIZE - 1)
    return (grid_coords @ (1, GRID_SIZE)).tolist()


def cells_to_points(cells: list[int], crop: CropRegion) -> np.ndarray:
    """Return the centers of `cells` as (N, 2) XY image coordinates."""
    rows, columns = np.divmod(cells, GRID_SIZE)
    return crop.denormalize_coords((np.stack([columns, rows], 1) + 0.5) / GRID_SIZE)


def points_to_shape(points: np.ndarray) -> Geometry:
    """Return the valid area enclosed by the (N, 2) vertices of a possibly self-intersecting polygon."""
    polygon = shapely.Polygon(points if len(points) >= 3 else None)
    return shapely.MultiPolygon(extract_polygons(shapely.make_valid(polygon, method="structure")))


def _build_vertex_encodings() -> Tensor:
    """Encode each possible vertex as 6 planes: (CELL_COUNT, 6, GRID_SIZE, GRID_SIZE).

    The planes are the one-hot vertex, and each cell's proximity (1), direction (2) and angle around the grid center (2)
    relative to it. The paper has only the one-hot plane, which 3 x 3 kernels cannot propagate to a distant next vertex.
    """
    coords = torch.cartesian_prod(torch.arange(GRID_SIZE), torch.arange(GRID_SIZE)).float()
    offsets = (coords[None] - coords[:, None]).transpose(1, 2)
    distances = offsets.norm(dim=1, keepdim=True)
    angles = torch.atan2(*(coords - (GRID_SIZE - 1) / 2).T)
    relative_angles = (angles[None] - angles[:, None])[:, None]
    planes = [
        (distances == 0).float(),
        3 * torch.exp(-distances / 5),
        2 * offsets / (distances + 1),
        2 * relative_angles.sin(),
        2 * relative_angles.cos(),
    ]
    return torch.cat(planes, 1).unflatten(2, (GRID_SIZE, GRID_SIZE))
