"""Running an ESM model on batches of sequences."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rawa_accel._backends.torch import has_reduced_float32
from rawa_accel._utils.arrays import round_up
from rawa_accel._utils.memory import retry_on_out_of_memory
from rawa_accel._utils.progress import track_progress
from rawa_accel.proteins._esm import checkpoint
from rawa_accel.proteins._esm.network import TokenBatch, has_fast_bfloat16, make_network
from rawa_accel.proteins._features.base import Source

# A core is fastest on a batch that fits its cache, and a GPU on a large one.
_BATCH_TOKENS = {"cpu": 512, "cuda": 65536}
# Each new shape has a setup cost in the libraries, so lengths are padded to a multiple of this.
_LENGTH_MULTIPLE = 8
# Not cuDNN's, which makes a new plan for each shape.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LOAD_LOCK = threading.Lock()  # transformers changes settings of the whole process while it loads.
_VALIDATION_SEQUENCES = ["MKTAYIAKQRQISFVKSHFSRQ", "MLCWDEGNP"]

type PoolFunction[Row] = Callable[[Iterable[Tensor], Tensor], list[Row]]
"""Maps each layer's residue states, and the proteins' lengths, to one result a protein."""


def select_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the dtype of the matrix products for `ESM`'s parameter `precision`."""
    if precision == "auto":
        return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    # TF32 is a setting of the whole process, which is not ours to change.
    return torch.float64 if has_reduced_float32(device) else torch.float32


def open_encoder(
    name: str, revision: str | None, device: torch.device, dtype: torch.dtype, offline: bool
) -> "Encoder":
    """Return a model's encoder. Calls share one copy of the weights until its files change."""
    try:
        with _LOAD_LOCK, checkpoint.silence_transformers():
            if not Path(name).is_dir():
                commit = checkpoint.resolve_commit(name, revision, offline)
                return _get_shared_encoder(name, commit, device, dtype, offline, None)
            files = [file for file in Path(name).iterdir() if file.is_file()]
            mtimes = frozenset((file.name, file.stat().st_mtime_ns) for file in files)
            return _get_shared_encoder(name, None, device, dtype, True, mtimes)
    except Exception as error:  # The hub, its client and safetensors share no other base class.
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"Cannot load the ESM model {name}: {reason} Give the hub name of an ESM-2 model that "
            "fits in memory, or a directory that holds one."
        ) from error


@lru_cache(maxsize=1)
def _get_shared_encoder(
    name: str,
    revision: str | None,
    device: torch.device,
    dtype: torch.dtype,
    offline: bool,
    mtimes: object,
) -> "Encoder":
    return Encoder(name, revision, device, dtype, offline)


class Encoder:
    """An ESM model on a device. Its matrix products are in `dtype`."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        device: torch.device,
        dtype: torch.dtype,
        offline: bool,
    ) -> None:
        self.device = device
        self.dtype = dtype
        model, self._vocabulary = checkpoint.load_checkpoint(name, revision, offline)
        self.layer_count = model.config.num_hidden_layers
        unknown_id = self._vocabulary["X"]
        self._token_ids = np.array([self._vocabulary.get(chr(i), unknown_id) for i in range(128)])
        self._digests = checkpoint.compute_digests(model, self._vocabulary)
        self.source: Source = {
            "description": name,
            "revision": revision,
            "digest": self._digests.content,
            "order": self._digests.order,
            "width": model.config.hidden_size,
        }
        with self._device_context(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            self.network = make_network(model, device, dtype, self._tokenize(_VALIDATION_SEQUENCES))

    def matches_source(self, source: Source) -> bool:
        """Return whether these are the weights that a featurizer recorded in `source`."""
        if "order" not in source:
            return source["digest"] == self._digests.version_1
        return (source["digest"], source["order"]) == (self._digests.content, self._digests.order)

    def embed[Row](
        self, sequences: list[str], pool: PoolFunction[Row], verbose: bool
    ) -> Generator[tuple[list[str], list[Row]]]:
        """Yield batches of `sequences`, the longest first, each with the results of `pool`."""
        batches = list(_make_batches(sequences, _BATCH_TOKENS[self.device.type]))
        # On a GPU, a second thread prepares its batch while the first waits for results.
        max_workers = len(batches) if self.device.type == "cpu" else 2
        with self._device_context(), _open_thread_pool(max_workers) as workers:
            results = workers.map(partial(self._embed_with_retry, pool=pool), batches)
            yield from zip(track_progress(batches, "ESM", verbose), results, strict=True)

    @contextmanager
    def _device_context(self) -> Iterator[None]:
        try:
            with sdpa_kernel(_ATTENTION_KERNELS):
                yield
        finally:
            # torch keeps the memory that it has used, which a fit on CuPy or JAX could not take.
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def _embed_with_retry[Row](self, batch: list[str], pool: PoolFunction[Row]) -> list[Row]:
        def embed_part(part: list[str]) -> list[Row]:
            with suppress(torch.OutOfMemoryError):
                return self._embed_batch(part, pool)
            raise MemoryError(
                f"{self.device} has too little free memory for {self.source['description']}. "
                "Choose a smaller model, or the device 'cpu'."
            )

        return retry_on_out_of_memory(embed_part, batch, lambda parts: list(chain(*parts)))

    @torch.inference_mode()
    def _embed_batch[Row](self, longest_first: list[str], pool: PoolFunction[Row]) -> list[Row]:
        tokens = self._tokenize(longest_first)
        lengths = torch.tensor([len(each) for each in longest_first], device=self.device)
        return pool((states[:, 1:] for states in self.network(tokens)), lengths)

    def _tokenize(self, longest_first: list[str]) -> TokenBatch:
        start_id, end_id, pad_id = (self._vocabulary[f"<{each}>"] for each in ("cls", "eos", "pad"))
        lengths = [len(each) + 2 for each in longest_first]
        ids = np.full((len(lengths), _get_padded_length(longest_first[0])), pad_id, np.int64)
        for row, sequence, length in zip(ids, longest_first, lengths, strict=True):
            row[0], row[length - 1] = start_id, end_id
            row[1 : length - 1] = self._token_ids[np.frombuffer(sequence.encode(), np.uint8)]
        device_ids = torch.from_numpy(ids).to(self.device)
        return TokenBatch(device_ids, device_ids != pad_id, lengths)


def _get_padded_length(sequence: str) -> int:
    return round_up(len(sequence) + 2, _LENGTH_MULTIPLE)


def _make_batches(sequences: list[str], max_tokens: int) -> Iterator[list[str]]:
    longest_first = sorted(sequences, key=len, reverse=True)
    start = 0
    while start < len(longest_first):
        size = max(1, max_tokens // _get_padded_length(longest_first[start]))
        yield longest_first[start : start + size]
        start += size


@contextmanager
def _open_thread_pool(max_workers: int) -> Iterator[ThreadPoolExecutor]:
    """Open a pool with a batch a core, since a small model's operations are too short to split."""
    thread_count = torch.get_num_threads()
    worker_count = min(max_workers, thread_count)
    initializer = partial(torch.set_num_threads, thread_count // worker_count)
    pool = ThreadPoolExecutor(worker_count, initializer=initializer)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
