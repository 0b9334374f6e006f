"""`PrefetchLoader`: options and wiring."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from . import _state
from ._compat import checkpoints, frameworks, ranks
from ._compat.callers import warn
from ._compat.forwarding import Forwarding, mirror, own_state, record_arguments
from ._features.cache import FeatureCache
from ._graph.attributes import features_device
from ._iteration import Iteration, Progress
from ._kept import Kept
from ._options import Options, key_set
from ._pipeline.background import wait_until_unread
from ._pipeline.weak import WeakList
from ._plan import Plan, Request, make_plan
from ._stats import Stats
from ._transfer.device import DeviceHelper, DeviceLike
from ._transfer.streams import StreamTransfer
from ._transfer.transfer import Transfer

Self = TypeVar("Self", bound="PrefetchLoader")

_TRANSIENT = ("_kept", "_progress", "_iterations")


class PrefetchLoader(Forwarding):
    """Yields the batches of `loader`, already on `device`.

    Other public attributes are read from and written to `loader`. The class derives from
    `DataLoader` only so that Lightning shards it.

    Args:
        loader: Any iterable. PyG's own loaders take faster paths.
        device: By default CUDA, then XPU, then the CPU.
        depth: Batches in flight beyond the one in use: 1, or enough to feed the threads.
        num_threads: The library's own threads; by default from the cores, and 0 starts none.
        background: Also run `loader` and `transform` off the caller's thread.
        timeout: Seconds to wait for a batch that a thread is making.
        transform: Applied to the batch on the device, on a side stream.
        keep_on_host: Keys that are not moved, such as "n_id".
        fast_sampling: Use the built-in sampler; None means only if PyG has no back end.
        feature_cache: Device memory for the hottest features: a size or a `FeatureCache`.
        engine: Where the built-in sampler samples and gathers; by default the GPU if it can.
        pad: Give every sampled batch the same shapes, as CUDA graphs need.
    """

    loader: Iterable[Any]
    device_helper: DeviceHelper
    _options: Options
    _cache: FeatureCache | None
    _kept: Kept
    _progress: Progress
    _iterations: WeakList[Iteration]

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
        engine: Literal["host", "device"] | None = None,
        pad: bool = False,
        **injected: Any,
    ) -> None:
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"loader must be iterable, got {loader!r}")
        frameworks.refuse_prepared(loader)
        original = frameworks.being_rebuilt(type(self), loader) if injected else None
        if original is not None:
            # Lightning passes only what a subclass's own signature names.
            vars(self).update({**original.__getstate__(), **vars(self)})
        else:
            keep = key_set(keep_on_host)
            options = Options(
                depth, num_threads, background, timeout, transform, keep, fast_sampling, engine, pad
            )
            self._configure(options, device, feature_cache)
        vars(self)["loader"] = frameworks.with_injected(loader, injected)
        self._attach()

    def _configure(
        self, options: Options, device: DeviceLike, cache: FeatureCache | int | str | None
    ) -> None:
        helper = DeviceHelper(device)
        vars(self).update(
            device=None if device is None else helper.device,
            feature_cache=cache,
            device_helper=helper,
            _options=options,
            _cache=cache if isinstance(cache, FeatureCache | None) else FeatureCache(cache),
        )

    def _replace_loader(self, loader: Iterable[Any]) -> None:
        self.close()
        vars(self)["loader"] = loader
        self._attach()

    def _attach(self, is_whole: bool = True) -> None:
        record_arguments(self, self._options)
        mirror(self)
        self._kept = Kept(self.loader, self._cache, self._options.keep_on_host)
        self._iterations, self._progress = WeakList(), Progress()
        if is_whole:
            self._plan_ahead()

    def _plan_ahead(self) -> Stats:
        """So that an option that cannot apply is an error at once."""
        stats = self._progress.stats = self._plan(self._request()).stats
        stats.engine = ""  # none has run
        return stats

    def _request(self) -> Request:
        # Code written for PyG's class overrides this method to move its own types.
        move = self.non_blocking_transfer
        is_ours = getattr(move, "__func__", None) is PrefetchLoader.non_blocking_transfer
        self._follow_features()
        transfer = self._transfer()
        return Request(self.loader, self._options, transfer, self._kept, None if is_ours else move)

    def _follow_features(self) -> None:
        """PyG's multi-GPU examples move the features to the rank's GPU and never set a device."""
        helper = self.device_helper
        if vars(self)["device"] is None and self._kept.graph and ranks.is_one_of_several():
            home = features_device(self._kept.graph.loader.data, helper.device.type)
            if home is not None and helper.is_gpu:
                is_set = helper.module.current_device() != 0
                helper.device = torch.device(home.type) if is_set else home

    def _transfer(self) -> Transfer:
        helper, keep = self.device_helper, self._options.keep_on_host
        if helper.is_gpu:
            return StreamTransfer(helper, keep, self._kept.device)
        return Transfer(helper.device, keep)

    def _plan(self, request: Request) -> Plan:
        plan, warned = make_plan(request), request.kept.warned
        for topic, message in plan.warnings.items():
            if topic not in warned:
                warned.add(topic)
                warn(message)
        return plan

    @property
    def device(self) -> torch.device:
        """The `torch.device` on which batches arrive."""
        return self.device_helper.device

    @property
    def stats(self) -> Stats:
        """Figures for the epoch under way, or the last one."""
        return self._progress.stats or self._plan_ahead()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start(forever=False)

    def cycle(self) -> Iterator[Any]:
        """Yields batches for ever, epoch after epoch, calling the sampler's `set_epoch`."""
        return self._start(forever=True)

    def _start(self, forever: bool) -> Iteration:
        frameworks.warn_if_unsharded(self.loader)
        iteration = Iteration(self._request(), self._plan, self._progress, forever)
        self._iterations.add(iteration)
        return iteration

    def __call__(self, index: Any) -> Any:
        """The batch that calling the loader gives, on the device. It is no part of an epoch."""
        if not callable(self.loader):
            raise TypeError(f"The wrapped {type(self.loader).__name__} is not callable")
        request = self._request()
        batches = [self._plan(request).call(index)]
        options = Options(
            1, 0, False, None, self._options.transform, self._options.keep_on_host, None
        )
        single = Request(
            batches, options, request.transfer, Kept(batches, None, frozenset()), request.mover
        )
        (batch,) = Iteration(single, make_plan, Progress(), forever=False)
        return batch

    def non_blocking_transfer(self, batch: Any) -> Any:
        """A copy of `batch` on the device, with its copies queued on the current stream."""
        if self.device.type == "cpu":
            return batch
        transfer = self._transfer()
        transfer.open()
        return transfer.move(batch).open()

    def close(self) -> None:
        """Ends every iteration under way and frees what is kept between epochs."""
        for iteration in self._iterations:
            iteration.close()
        self._kept.close()
        if self._cache is not None and self._cache is not vars(self)["feature_cache"]:
            self._cache.clear()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered."""
        source, position = make_plan(self._request()).resumable, self._progress.position
        return checkpoints.state_to_save(self, self.loader, source, position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from the position in `state_dict`."""
        source = make_plan(self._request()).resumable
        if checkpoints.holds_no_position(self, source, state_dict):
            return
        saved = checkpoints.state_to_load(self, state_dict, self._kept.counter.number)
        if isinstance(source, str):
            raise TypeError(f"This loader cannot resume: {source}")
        _state.check(source, saved)
        for iteration in self._iterations:
            iteration.close()
        wait_until_unread(self.loader, self._options.patience)
        source.load(saved["state"])
        self._kept.counter.set(saved["epoch"])
        self._progress.position = None
        checkpoints.after_load(self, saved)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.loader})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in own_state(self).items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(is_whole=False)  # a loader that refers to its wrapper is still being restored


def rewrapped(wrapper: Self, loader: Iterable[Any], **changes: Any) -> Self:
    """A copy of `wrapper`, with all that a subclass has added, around another loader."""
    clone = type(wrapper).__new__(type(wrapper))
    vars(clone).update(wrapper.__getstate__(), loader=loader)
    device, cache = (changes.pop(name, vars(wrapper)[name]) for name in ("device", "feature_cache"))
    if "keep_on_host" in changes:
        changes["keep_on_host"] = key_set(changes["keep_on_host"])
    clone._configure(replace(wrapper._options, **changes), device, cache)
    clone._attach()
    return clone
