"""The only module that calls XGBoost. It trains in memory, out of core, or on a Dask cluster."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from msaf_skip.cluster import NO_WORKER_SECONDS
from msaf_skip.errors import MsafSkipError
from msaf_skip.util.types import Array

try:
    import xgboost
except ImportError as error:
    raise MsafSkipError("sessions need XGBoost: pip install 'msaf_skip[sessions]'") from error
except ValueError as error:  # A multi-line XGBoostError: its shared library failed to load
    raise MsafSkipError(
        "XGBoost cannot be loaded, probably because OpenMP is missing; "
        "on macOS: brew install libomp"
    ) from error

if TYPE_CHECKING:
    from distributed import Client

Booster = xgboost.Booster

_BLOCK_ROW_COUNT = 250_000
_MAX_BLOCKS_IN_MEMORY = 4
_EARLY_STOPPING_ROUNDS = 10


class TrainingMatrix(NamedTuple):
    """Training examples. `base_margins` are the log odds that the trees' outputs are added to."""

    features: Array
    labels: Array
    base_margins: Array


# Every call must yield the same examples.
type ExampleSource = Callable[[], Iterable[TrainingMatrix]]


@dataclass(frozen=True)
class BoosterTrainer:
    """Trains locally, or on the cluster of `client`. A `thread_count` of 0 uses every core."""

    thread_count: int = 0
    seed: int = 0
    client: Client | None = None

    def train_booster(
        self,
        examples: ExampleSource,
        parameters: dict[str, Any],
        round_count: int,
        validation_examples: ExampleSource | None = None,
    ) -> Booster:
        """Train for `round_count` rounds, with early stopping on any `validation_examples`."""
        defaults = {"objective": "binary:logistic", "max_bin": 256, "seed": self.seed}
        parameters = defaults | parameters
        options = {
            "num_boost_round": round_count,
            "verbose_eval": False,
            "early_stopping_rounds": _EARLY_STOPPING_ROUNDS if validation_examples else None,
        }
        sources = [examples, validation_examples] if validation_examples else [examples]
        if self.client:
            booster = _train_on_cluster(self.client, sources, parameters, options)
        else:
            booster = _train_locally(sources, parameters | {"nthread": self.thread_count}, options)
        booster.set_param({"nthread": self.thread_count})
        return booster[: booster.best_iteration + 1] if validation_examples else booster


class _BlockIterator(xgboost.DataIter):
    """Feeds an external-memory matrix, which caches the examples at `cache_prefix`."""

    def __init__(self, examples: ExampleSource, cache_prefix: Path) -> None:
        super().__init__(cache_prefix=str(cache_prefix))
        self.examples = examples
        self.reset()

    def reset(self) -> None:
        self.blocks = _iterate_blocks(self.examples())

    def next(self, input_data: Callable[..., None]) -> bool:
        block = next(self.blocks, None)
        if block:
            input_data(data=block.features, label=block.labels, base_margin=block.base_margins)
        return block is not None


def predict_probabilities(booster: Booster, features: Array, base_margins: Array) -> Array:
    return booster.inplace_predict(features, base_margin=base_margins)


def serialize_booster(booster: Booster) -> Array:
    return np.frombuffer(booster.save_raw("ubj"), np.uint8)


def deserialize_booster(data: Array) -> Booster:
    return Booster(model_file=bytearray(data))


def _iterate_blocks(matrices: Iterable[TrainingMatrix]) -> Iterator[TrainingMatrix]:
    """Concatenate small matrices, since XGBoost has a large fixed cost for each."""
    pending, row_count = [], 0
    for matrix in matrices:
        pending.append(matrix)
        row_count += len(matrix.labels)
        if row_count >= _BLOCK_ROW_COUNT:
            yield _concatenate_matrices(pending)
            pending, row_count = [], 0
    if pending:
        yield _concatenate_matrices(pending)


def _concatenate_matrices(matrices: list[TrainingMatrix]) -> TrainingMatrix:
    return TrainingMatrix(*map(np.concatenate, zip(*matrices, strict=True)))


def _train_locally(
    sources: list[ExampleSource], parameters: dict[str, Any], options: dict[str, Any]
) -> Booster:
    # A separate scope frees the matrices before their cache files are deleted.
    def train_with_cache(directory: Path) -> Booster:
        matrix_options = {name: parameters[name] for name in ("max_bin", "nthread")}
        training = _build_dmatrix(sources[0], directory / "training", **matrix_options)
        matrix_options["ref"] = training
        validation_sets = [
            (_build_dmatrix(source, directory / "validation", **matrix_options), "validation")
            for source in sources[1:]
        ]
        return xgboost.train(parameters, training, evals=validation_sets, **options)

    with tempfile.TemporaryDirectory(prefix="msaf_skip_") as cache_directory:
        try:
            return train_with_cache(Path(cache_directory))
        except xgboost.core.XGBoostError as error:
            cause = str(error).splitlines()[0]
            raise MsafSkipError(
                f"{cache_directory}: training failed, possibly because the disk is full: {cause}"
            ) from error


def _build_dmatrix(examples: ExampleSource, cache_prefix: Path, **options: Any) -> xgboost.DMatrix:
    """Return an in-memory matrix, or an external-memory one above `_MAX_BLOCKS_IN_MEMORY`."""
    blocks = list(islice(_iterate_blocks(examples()), _MAX_BLOCKS_IN_MEMORY + 1))
    if len(blocks) > _MAX_BLOCKS_IN_MEMORY:
        del blocks
        return xgboost.ExtMemQuantileDMatrix(_BlockIterator(examples, cache_prefix), **options)
    features, labels, base_margins = _concatenate_matrices(blocks)
    return xgboost.QuantileDMatrix(features, labels, base_margin=base_margins, **options)


def _train_on_cluster(
    client: Client,
    sources: list[ExampleSource],
    parameters: dict[str, Any],
    options: dict[str, Any],
) -> Booster:
    try:
        from xgboost import dask as distributed_xgboost
    except ImportError as error:
        raise MsafSkipError(
            "training on a cluster needs pip install 'msaf_skip[cluster]'"
        ) from error

    address = client.scheduler.address if client.scheduler else "the scheduler"
    try:
        client.wait_for_workers(1, timeout=NO_WORKER_SECONDS)
        with client.as_current():
            matrices: list[Any] = []
            for source in sources:
                features, labels, base_margins = _scatter_examples(client, source)
                matrices.append(
                    distributed_xgboost.DaskQuantileDMatrix(
                        client,
                        features,
                        labels,
                        base_margin=base_margins,
                        max_bin=parameters["max_bin"],
                        ref=matrices[0] if matrices else None,
                    )
                )
            validation_sets = [(matrix, "validation") for matrix in matrices[1:]]
            return distributed_xgboost.train(
                client, parameters, matrices[0], evals=validation_sets, **options
            )["booster"]
    except MsafSkipError:
        raise
    except Exception as error:  # Dask re-raises any exception of a worker
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise MsafSkipError(f"{address}: training on the cluster failed: {cause}") from error


def _scatter_examples(client: Client, examples: ExampleSource) -> list[Any]:
    """Return a Dask array for each field of `TrainingMatrix`.

    Each block is sharded over the workers, so this process holds one block at a time.
    """
    import dask.array

    workers = list(client.nthreads())
    shards_by_field: list[list[Any]] = [[] for _ in TrainingMatrix._fields]
    for block in _iterate_blocks(examples()):
        for remote_shards, values in zip(shards_by_field, block, strict=True):
            shards = np.array_split(values, min(len(workers), len(values)))
            for worker, shard in zip(workers, shards, strict=False):
                future = client.scatter(np.ascontiguousarray(shard), workers=worker, hash=False)
                remote_shards.append(dask.array.from_delayed(future, shard.shape, shard.dtype))
    return [dask.array.concatenate(remote_shards) for remote_shards in shards_by_field]
