"""`PrefetchLoader`, the wrapper that users see."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from . import _ranks as ranks
from ._choose_source import choose_source, start_epoch
from ._large_graph.features.cache import FeatureCache, contents_of
from ._large_graph.graph.view import features_device
from ._large_graph.visits import LoaderClient
from ._options import Options, key_set
from ._order.progress import Resumable
from ._prefetch.background import wait_for_background_threads
from ._prefetch.device import DeviceHelper, DeviceLike
from ._prefetch.prefetcher import Prefetcher, deliver_one
from ._prefetch.streams import Pace, StreamTransfer
from ._prefetch.transfer import Transfer
from ._prefetch.workers import end_workers
from ._public import PublicClass
from ._source import Context
from ._stats import Stats
from ._weak import WeakList
from .integrations import _checkpoints as checkpoints
from .integrations import _frameworks as frameworks
from .integrations._forwarding import Forwarding, mirror, own_state, record_arguments

Self = TypeVar("Self", bound="PrefetchLoader")

# The attributes that a copy or a pickle leaves out. `_attach` makes them anew.
_TRANSIENT = ("_context", "_iterations", "_pace", "_cache_client")


class PrefetchLoader(Forwarding, metaclass=PublicClass):
    """Yields the batches of `loader`, already on `device`.

    Other public attributes are read from and written to `loader`. The class derives from
    `DataLoader` only so that Lightning shards it.

    Args:
        loader: Any iterable. PyG's `DataLoader` and the loaders that sample take faster paths.
        device: Where the batches go. By default CUDA, then XPU, then the CPU.
        depth: The batches in flight beyond the one in use. By default 1, or enough to feed the
            threads.
        num_threads: The library's own threads. By default one for each core, up to 8. They never
            run your code, and 0 starts none.
        background: Whether one more thread runs `loader` and `transform`.
        timeout: The seconds to wait for a batch that a thread is making.
        transform: Applied to each batch on the device, on a side stream.
        keep_on_host: The keys or attributes that are not moved, such as "n_id".
        fast_sampling: Whether the built-in sampler stands in for PyG's. By default it does if it
            can, and with True it is an error if it cannot.
        feature_cache: Device memory for the most used features: a size such as "4GB", or a
            `FeatureCache` that several loaders share.
        engine: Whether the "host" or the "device" samples and gathers. By default the GPU does
            if it can.
        pad: Whether to give every batch of graphs the same shapes, as CUDA graphs need.
        **injected: Only for Lightning, which passes a sampler when it rebuilds a loader.

    Example:
        >>> loader = PrefetchLoader(DataLoader(dataset, batch_size=128, shuffle=True))
        >>> model = model.to(loader.device)
        >>> for batch in loader:
        ...     loss = criterion(model(batch), batch.y)
        >>> print(loader.stats)
    """

    loader: Iterable[Any]
    device_helper: DeviceHelper
    _options: Options
    _cache: FeatureCache | None
    _context: Context
    _iterations: WeakList[Prefetcher]
    _pace: Pace
    _cache_client: LoaderClient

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
        original = frameworks.wrapper_being_rebuilt(type(self), loader) if injected else None
        if original is not None:
            # Lightning passes only what a subclass's own signature names.
            vars(self).update({**original._lasting_vars(), **vars(self)})
        else:
            keep = key_set(keep_on_host)
            options = Options(
                depth, num_threads, background, timeout, transform, keep, fast_sampling, engine, pad
            )
            self._configure(options, device, feature_cache)
        vars(self)["loader"] = frameworks.with_injected_sampler(loader, injected)
        self._attach()

    def _configure(
        self, options: Options, device: DeviceLike, cache: FeatureCache | int | str | None
    ) -> None:
        """Sets the options, the device and the cache on the wrapper, and not on the loader."""
        helper = DeviceHelper(device)
        vars(self).update(
            device=None if device is None else helper.device,
            feature_cache=cache,
            device_helper=helper,
            _options=options,
            _cache=cache if isinstance(cache, FeatureCache | None) else FeatureCache(cache),
        )

    def _replace_loader(self, loader: Iterable[Any]) -> None:
        """Serves an assignment to `wrapper.loader`."""
        self.close()
        vars(self)["loader"] = loader
        self._attach()

    def _attach(self, is_loader_ready: bool = True) -> None:
        """Sets the wrapper up for its loader, when it is made, unpickled or given another.

        It copies the options and the loader's settings to where Lightning looks for them, and
        starts with no epoch behind it. If `is_loader_ready`, it also checks that the options can
        apply.
        """
        record_arguments(self, self._options)
        mirror(self)
        cache = None if self._cache is None else contents_of(self._cache)
        self._context = Context(self.loader, self._options, cache)
        self._iterations, self._pace = WeakList(), Pace()
        if cache is not None:  # it holds its clients weakly
            self._cache_client = LoaderClient(self.loader, self._options.keep_on_host)
            cache.clients.add(self._cache_client)
        if is_loader_ready:
            self._check_options()

    def _check_options(self) -> Stats:
        """Chooses a source before any epoch, so that an option that cannot apply fails at once."""
        self._context.stats = stats = choose_source(self._context, self._transfer()).stats
        return stats

    def _follow_features(self) -> None:
        """With no `device` given, makes one rank of several use the GPU that has its features.

        PyG's multi-GPU examples move the features to the rank's GPU, and never set a device.
        """
        helper = self.device_helper
        if vars(self)["device"] is not None or not (helper.is_gpu and ranks.is_one_of_several()):
            return
        home = features_device(getattr(self.loader, "data", None), helper.device.type)
        if home is not None:
            has_set_a_device = helper.module.current_device() != 0
            helper.device = torch.device(home.type) if has_set_a_device else home

    def _transfer(self, pace: Pace | None = None) -> Transfer:
        """A new object that moves batches to the device. By default all epochs share a `pace`."""
        self._follow_features()
        helper, keep = self.device_helper, self._options.keep_on_host
        # Code written for PyG's class overrides this method to move its own types.
        move = self.non_blocking_transfer
        is_ours = getattr(move, "__func__", None) is PrefetchLoader.non_blocking_transfer
        own_move = None if is_ours else move
        if helper.is_gpu:
            return StreamTransfer(helper, keep, own_move, pace or self._pace)
        return Transfer(helper.device, keep, own_move)

    @property
    def device(self) -> torch.device:
        """The `torch.device` on which batches arrive."""
        return self.device_helper.device

    @property
    def stats(self) -> Stats:
        """Figures for the epoch under way, or the last one."""
        return self._context.stats or self._check_options()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start(forever=False)

    def cycle(self) -> Iterator[Any]:
        """Yields batches for ever, epoch after epoch, calling the sampler's `set_epoch`."""
        return self._start(forever=True)

    def _start(self, forever: bool) -> Iterator[Any]:
        """Starts one iteration, from the loaded state if there is one."""
        frameworks.warn_if_unsharded(self.loader)
        return checkpoints.start_iteration(
            self, self._context.progress, partial(self._open, forever)
        )

    def _open(self, forever: bool) -> Prefetcher:
        context, transfer = self._context, self._transfer()
        iteration = Prefetcher(context, transfer, partial(start_epoch, context, transfer), forever)
        self._iterations.add(iteration)  # so that `close` can end it
        return iteration

    def __call__(self, index: Any) -> Any:
        """The batch that calling the loader gives, on the device. It is no part of an epoch."""
        if not callable(self.loader):
            raise TypeError(f"The wrapped {type(self.loader).__name__} is not callable")
        transfer = self._transfer(Pace())  # it does not wait for the steps of an epoch under way
        transfer.open()
        return deliver_one(
            self._context, transfer, choose_source(self._context, transfer).batch_of(index)
        )

    def non_blocking_transfer(self, batch: Any) -> Any:
        """A copy of `batch` on the device, with its copies queued on the current stream."""
        if self.device.type == "cpu":
            return batch
        transfer = self._transfer()
        transfer.open()
        return transfer.move(batch)

    def close(self) -> None:
        """Ends every iteration under way and frees what is kept between epochs."""
        for iteration in self._iterations:
            iteration.close()
        self._context.memos.clear()
        end_workers(self.loader)
        self._context.declined = {}
        if self._cache is not None and self._cache is not vars(self)["feature_cache"]:
            self._cache.clear()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """The epoch position after the last batch delivered, for `load_state_dict` to resume at."""
        return checkpoints.save_position(self, self._context.progress, self._resumable())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from the epoch position in `state_dict`.

        It ends any iteration under way.
        """
        progress = self._context.progress
        checkpoints.load_position(self, progress, self._resumable(), state_dict, self._stop)

    def _stop(self) -> None:
        for iteration in self._iterations:
            iteration.close()
        wait_for_background_threads(self.loader, self._options.lock_timeout)

    def _resumable(self) -> Resumable | str:
        """What saves and loads this loader's epoch position, or why nothing can."""
        return choose_source(self._context, self._transfer()).resumable_or_reason()

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.loader})"

    def _lasting_vars(self) -> dict[str, Any]:
        """The attributes that a copy gets. It has no epoch under way."""
        return {name: value for name, value in own_state(self).items() if name not in _TRANSIENT}

    def __getstate__(self) -> dict[str, Any]:
        # With the options as a dict, a pickle names no class that is private.
        return {**self._lasting_vars(), "_options": dict(vars(self._options))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_options"], dict):  # releases up to 0.2.0 stored the object
            vars(self)["_options"] = Options(**state["_options"])
        # A loader that refers to its wrapper is still being restored.
        self._attach(is_loader_ready=False)


def rewrapped(wrapper: Self, loader: Iterable[Any], **changes: Any) -> Self:
    """A copy of `wrapper`, with all that a subclass has added, around another loader.

    The Accelerate integration uses it to wrap a rank's shard of the loader. `changes` are arguments
    of the constructor that get other values.
    """
    clone = type(wrapper).__new__(type(wrapper))
    vars(clone).update(wrapper._lasting_vars(), loader=loader)
    device = changes.pop("device", vars(wrapper)["device"])
    cache = changes.pop("feature_cache", vars(wrapper)["feature_cache"])
    if "keep_on_host" in changes:
        changes["keep_on_host"] = key_set(changes["keep_on_host"])
    clone._configure(replace(wrapper._options, **changes), device, cache)
    clone._attach()
    return clone
