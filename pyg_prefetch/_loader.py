"""`PrefetchLoader`: options and wiring."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from . import _frameworks, _state
from ._device import DeviceHelper, DeviceLike
from ._forwarding import ARGUMENTS, Forwarding
from ._graph.cache import FeatureCache
from ._graph.route import choose_source
from ._iteration import Iteration, Progress
from ._loaders import has_state
from ._options import Options, key_set
from ._source import Source
from ._stages import Stages
from ._stats import Stats
from ._transfer import Transfer
from ._workers import wait_until_unread

Self = TypeVar("Self", bound="PrefetchLoader")

_TRANSIENT = ("_source", "_progress", "_iterations")


class PrefetchLoader(Forwarding):
    """Yields the batches of `loader`, already on `device`.

    Other public attributes are read from and written to `loader`. The class derives from
    `DataLoader` only so that Lightning shards it.

    Args:
        loader: Any iterable. PyG's node and link loaders take a faster path.
        device: By default CUDA, then XPU, then the CPU.
        depth: Batches in flight beyond the one in use: 1, or enough to feed the threads.
        num_threads: The library's own threads; by default from the cores, and 0 starts none.
        background: Also run `loader` and `transform` off the caller's thread.
        timeout: Seconds to wait for a batch that a thread is making.
        transform: Applied to the batch on the device, on a side stream.
        keep_on_host: Keys that are not moved, such as "n_id".
        fast_sampling: Use the built-in sampler; None means only if PyG has no back end.
        feature_cache: Device memory for the hottest features: a size or a `FeatureCache`.
    """

    loader: Iterable[Any]
    device_helper: DeviceHelper
    _options: Options
    _cache: FeatureCache | None
    _source: Source
    _progress: Progress
    _iterations: weakref.WeakSet[Iteration]

    def __init__(
        self,
        loader: Iterable[Any],
        device: DeviceLike = None,
        *,
        depth: int | None = None,
        num_threads: int | None = None,
        background: bool = False,
        timeout: float | None = None,
        transform: Callable[[Any], Any] | None = None,
        keep_on_host: Iterable[str] = (),
        fast_sampling: bool | None = None,
        feature_cache: FeatureCache | int | str | None = None,
        **injected: Any,
    ) -> None:
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"loader must be iterable, got {loader!r}")
        _frameworks.refuse_prepared(loader)
        keep = key_set(keep_on_host)
        options = Options(depth, num_threads, background, timeout, transform, keep, fast_sampling)
        shared = feature_cache is None or isinstance(feature_cache, FeatureCache)
        helper = DeviceHelper(device)
        vars(self).update(
            vars(options),
            device=None if device is None else helper.device,
            feature_cache=feature_cache,
            dataset=...,  # Lightning insists that it is there, but reading it asks the loader
            loader=_frameworks.with_injected(loader, injected),
            device_helper=helper,
            _options=options,
            _cache=feature_cache if shared else FeatureCache(feature_cache),  # type: ignore[arg-type]
        )
        self._attach()

    def _replace_loader(self, loader: Iterable[Any]) -> None:
        self.close()
        vars(self)["loader"] = loader
        self._attach()

    def _attach(self) -> None:
        self._source = choose_source(self.loader, self._options, self._cache)
        self._progress = Progress(self._source.new_stats())
        self._iterations = vars(self).get("_iterations") or weakref.WeakSet()

    def _arguments(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ARGUMENTS}

    @property
    def device(self) -> Any:
        """The `torch.device` on which batches arrive."""
        return self.device_helper.device

    @property
    def stats(self) -> Stats:
        """Figures for the epoch under way, or the last one."""
        return self._progress.stats

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start(forever=False)

    def cycle(self) -> Iterator[Any]:
        """Yields batches for ever, epoch after epoch, calling the sampler's `set_epoch`."""
        return self._start(forever=True)

    def _start(self, forever: bool) -> Iteration:
        _frameworks.warn_if_unsharded(self.loader)
        self._source = choose_source(self.loader, self._options, self._cache, self._source)
        # Code written for PyG's class overrides this method to move its own types.
        move = self.non_blocking_transfer
        is_ours = getattr(move, "__func__", None) is PrefetchLoader.non_blocking_transfer
        transfer = Transfer(self.device_helper, self._options.keep_on_host)
        stages = Stages(self._source, self._options, transfer, None if is_ours else move)
        iteration = Iteration(stages, self._progress, forever)
        self._iterations.add(iteration)
        return iteration

    def non_blocking_transfer(self, batch: Any) -> Any:
        """A copy of `batch` on the device, with its copies queued on the current stream."""
        if self.device.type == "cpu":
            return batch
        return Transfer(self.device_helper, self._options.keep_on_host).move(batch).open()

    def close(self) -> None:
        """Ends every iteration under way and frees what is kept between epochs."""
        for iteration in list(self._iterations):
            iteration.close()
        self._source.close()
        if self._cache is not None and self._cache is not vars(self)["feature_cache"]:
            self._cache.clear()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered."""
        if _frameworks.is_calling() and not has_state(self.loader):
            return {}  # they save whatever has this method; the bare loader would save nothing
        return _state.save(self._source, self._progress.position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from the position in `state_dict`."""
        if _frameworks.is_calling():
            if not state_dict:
                return
            if "kind" not in state_dict:  # a checkpoint from before the loader was wrapped
                state_dict = _state.around(self._source, state_dict)
        _state.check(self._source, state_dict)
        for iteration in list(self._iterations):
            iteration.close()
        wait_until_unread(self.loader, self._options.timeout)
        _state.load(self._source, state_dict)
        self._progress.position = None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.loader})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()
