"""Worker processes that sample crops and simulate the annotator, so that the training process only runs networks."""

import mmap
import multiprocessing
from multiprocessing.connection import Connection

import numpy as np

from ml_backend.inference.high_resolution import MIN_CROP_SIDE
from ml_backend.structures.constants import IMAGE_SIZE, IMAGE_SIZES
from ml_backend.structures.crop import CropRegion
from training.segmenter.batches import EpisodeBatch, collate_episodes
from training.segmenter.episodes import Episode
from training.segmenter.sampler import CropSampler, TrainingSample

# When more episodes end in one round, the others restart on their old crops, whose features are already encoded.
_MAX_NEW_SAMPLE_FRACTION = 0.25
# This fraction of the high-resolution examples has no mask input, so that the decoder does not learn to copy it.
_MASK_INPUT_DROPOUT = 0.15


class EpisodeWorker:
    """Runs one batch of episodes in a forked process, which shares `batches` and `logits`.

    The process fills `batches[size]`, and sends `size` and the indices of the episodes with new pixels through
    `connection`. Any reply tells it that `logits` is up to date. As in serving, a round at IMAGE_SIZE comes first. If
    the samples are larger, its logits are the mask input of a second pass.

    Attributes:
        batches: The inputs and targets, by input size.
        logits: float32, with the shape of the targets at IMAGE_SIZE.
    """

    def __init__(
        self, sampler: CropSampler, batch_size: int, frequencies: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._sampler, self._frequencies, self._rng = sampler, frequencies, rng
        self._max_new_sample_count = max(1, int(_MAX_NEW_SAMPLE_FRACTION * batch_size))
        examples = [Episode(self._draw_sample(), rng)] * batch_size
        self.batches = {
            size: EpisodeBatch._make(
                map(
                    _allocate_shared_array,
                    collate_episodes(examples, np.zeros((batch_size, size, size, 3), np.uint8), frequencies),
                )
            )
            for size in IMAGE_SIZES
            if size <= len(examples[0].sample.pixels)
        }
        self.logits = _allocate_shared_array(self.batches[IMAGE_SIZE].targets)

        context = multiprocessing.get_context("fork")
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(target=self._run_episodes, args=(child_connection,), daemon=True)
        self._process.start()
        child_connection.close()

    def stop_process(self) -> None:
        self._process.kill()
        self._process.join()

    def _run_episodes(self, connection: Connection) -> None:
        self.connection.close()
        rng = self._rng
        episodes = [Episode(self._draw_sample(), rng) for _ in self.logits]
        new_indices = list(range(len(episodes)))
        while True:
            mask_inputs = None
            for size in self.batches:
                self._write_batch(size, episodes, new_indices, mask_inputs)
                connection.send((size, new_indices))
                connection.recv()
                mask_inputs = [logits if rng.random() > _MASK_INPUT_DROPOUT else None for logits in self.logits]
            ended_indices = [
                index for index, episode in enumerate(episodes) if not episode.advance(self.logits[index].copy())
            ]
            new_indices = rng.permutation(ended_indices)[: self._max_new_sample_count].tolist()
            for index in ended_indices:
                episodes[index] = Episode(self._draw_sample() if index in new_indices else episodes[index].sample, rng)

    def _write_batch(
        self, size: int, episodes: list[Episode], new_indices: list[int], mask_inputs: list[np.ndarray | None] | None
    ) -> None:
        shared_batch = self.batches[size]
        for index in new_indices:
            pixels = episodes[index].sample.pixels
            shared_batch.pixels[index] = CropRegion(0, 0, *pixels.shape[:2]).extract_pixels(pixels, size)
        batch = collate_episodes(episodes, shared_batch.pixels, self._frequencies, mask_inputs)
        for shared_array, array in zip(shared_batch[1:], batch[1:], strict=True):
            shared_array[:] = array

    def _draw_sample(self) -> TrainingSample:
        """Return a sample. A large one has a crop that the high-resolution stage accepts."""
        while True:
            sample = self._sampler.sample_crop()
            if sample and (len(sample.pixels) == IMAGE_SIZE or max(sample.labels.shape[1:]) >= MIN_CROP_SIDE):
                return sample


def _allocate_shared_array(example: np.ndarray) -> np.ndarray:
    """Return a zeroed array like `example` in an anonymous mapping, which forked processes share."""
    return np.frombuffer(mmap.mmap(-1, example.nbytes), example.dtype).reshape(example.shape)
