"""Defines `Trainer`, which splits each batch to fit the device and still makes the whole batch's update."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from operator import attrgetter, itemgetter
from typing import Any, TypeVar, cast

import lightning
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision

from isobatch import hooks
from isobatch.adapters.lightning import _compat, accumulation, epoch_loop_compat
from isobatch.adapters.lightning.device_strategies import convert_strategy
from isobatch.adapters.lightning.dry_run import Action, DryRun
from isobatch.adapters.lightning.loaders import BatchSamplerEpochSetter
from isobatch.adapters.lightning.stats import TrainerStats
from isobatch.batches import containers
from isobatch.engine import status
from isobatch.engine.engine import Engine, StepRequest
from isobatch.engine.planner import Planner
from isobatch.engine.probe import ProbeResult
from isobatch.engine.verify import SplitCheckResult, verify
from isobatch.errors import UsageError, set_up_logging
from isobatch.options import Randomness, SplitMode, SplitOptions
from isobatch.plan import BatchPlan, require_positive
from isobatch.private_names import require_supported_libraries
from isobatch.units import parse_bytes
from isobatch.versions import LOWEST_PYTHON_FOR_RANKS, NEEDS_NEWER_PYTHON_FOR_RANKS

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_DRY_RUN_ARGUMENTS = ("precision", "plugins", "max_steps", "max_epochs", "limit_train_batches", "inference_mode")
"""The arguments that `probe` and `verify` pass on to the temporary trainer that they run."""
_ARGUMENTS_BEFORE_CKPT_PATH = 4


def _checking_package(method: F) -> F:
    """Wrap one of Lightning's methods so that it explains itself when it is given a module of the other package."""

    @wraps(method)
    def checked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_other_package(args[0] if args else kwargs.get("model"))
        return method(trainer, *args, **kwargs)

    return cast(F, checked)


def _calling_hook(fit: F) -> F:
    """Wrap Lightning's `fit` so that it runs inside the context of the trial's hook, if one is installed."""

    @wraps(fit)
    def hooked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if hooks.installed is None:
            return fit(trainer, *args, **kwargs)
        with hooks.installed.fitting(trainer) as resumes_by_itself:
            if resumes_by_itself:
                args = args[:_ARGUMENTS_BEFORE_CKPT_PATH]
                kwargs["ckpt_path"] = None
            return fit(trainer, *args, **kwargs)

    return cast(F, hooked)


def _refuse_other_package(model: object) -> None:
    is_from_other_package = any(base.__module__.startswith("pytorch_lightning.") for base in type(model).__mro__)
    if is_from_other_package and not isinstance(model, LightningModule):
        raise UsageError(
            f"{type(model).__name__} is built on `pytorch_lightning`, and isobatch.Trainer on `lightning`, and the two "
            "do not mix. Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`, and "
            "`from pytorch_lightning` with `from lightning.pytorch`. Nothing else needs to change."
        )


class Trainer(lightning.Trainer):
    """Trains as `lightning.Trainer` would on the whole notional batch, with unlimited memory.

    The notional batch is one batch of the training loader, or `accumulate_grad_batches` of them collated as one.

    Args:
        max_micro_batch: The most that one forward pass may hold, in the notional batch's unit. Skips the probe.
        memory_limit: Bytes, or a size such as "2GiB", that each process's tensors must stay within.
        accumulation_steps: Micro-batches per device per update. Skips the probe.
        equal_micro_batches: Use the largest divisor of the batch that fits.
        split: How to cut a batch that does not fit. `step` runs the step on each micro-batch. `layers` runs it once,
            with the layers that treat rows independently in parts. `offload` runs it once, and keeps what it saves for
            backward on the host. `auto` takes the first of those that is exact and fits, and `never` takes none.
        randomness: `keyed` makes the step's random draws follow from the seed, the update and the row. `exact` also
            keys the dropout in a GPU's fused kernels, and `native` leaves all draws to torch.
        batch_norm_group: Make BatchNorm normalise fixed groups of this many rows, and not the whole notional batch.
        require_exact: If no exact way to run the batch fits, raise `InexactSplitError`. Otherwise warn, and go on.
    """

    callbacks: list[lightning.Callback]

    def __init__(
        self,
        max_micro_batch: float | None = None,
        memory_limit: int | str | None = None,
        accumulation_steps: int | None = None,
        equal_micro_batches: bool = False,
        *,
        split: SplitMode = "auto",
        randomness: Randomness = "keyed",
        batch_norm_group: int | None = None,
        require_exact: bool = True,
        **kwargs: Any,
    ) -> None:
        require_supported_libraries()
        split_options: dict[str, Any] = {
            "split": split,
            "randomness": randomness,
            "batch_norm_group": batch_norm_group,
            "require_exact": require_exact,
        }
        if hooks.installed is not None:
            split_options |= hooks.installed.split_options
        options = SplitOptions(max_micro_batch, accumulation_steps, equal_micro_batches, **split_options)
        super().__init__(**kwargs)
        epoch_loop_compat.install(self)
        self._lightning_arguments = kwargs
        self._micro_batching = convert_strategy(self.strategy, options)
        self._probe_planner: Planner | None = None
        self._is_dry_run = False
        self.memory_limit = memory_limit
        _compat.disable_distributed_sampler(self)
        self.callbacks.insert(0, BatchSamplerEpochSetter())
        if str(kwargs.get("precision")) in ("16", "16-mixed") and self.strategy.root_device.type == "cpu":
            # Lightning would switch to bf16 on a CPU, which would make the arithmetic depend on the machine.
            self.strategy.precision_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        set_up_logging()
        if hooks.installed is not None:
            hooks.installed.configure(self)

    @property
    def memory_limit(self) -> int | None:
        """Return the limit in bytes. It may be lowered in mid-run: a batch that no longer fits is split finer."""
        return self._micro_batching.options.memory_limit

    @memory_limit.setter
    def memory_limit(self, size: int | str | None) -> None:
        limit = None if size is None else parse_bytes(size)
        self._micro_batching.options.memory_limit = limit
        if self._micro_batching.engine is not None:
            self._micro_batching.engine.runner.memory.limit = limit

    @property
    def batch_plan(self) -> BatchPlan | None:
        """Return this rank's plan for training, or None before the first batch or `probe`."""
        plans = [self._planner.plan if self._planner else None]
        if self._micro_batching.manual is not None:
            plans.append(self._micro_batching.manual.calls.plan)
        return min(filter(None, plans), key=attrgetter("micro_batch"), default=None)

    @property
    def probe_result(self) -> ProbeResult | None:
        """Return what the probe measured for `batch_plan`, or None if it has not run or was skipped."""
        return self._planner.probe_result if self._planner else None

    @property
    def split_invariant(self) -> bool | None:
        """Return whether every update so far was the whole batch's, or None if that is not known."""
        engine = self._micro_batching.fit_engine
        if self._micro_batching.manual is not None:
            return self._micro_batching.manual.is_split_invariant
        return None if engine is None else status.is_split_invariant(engine)

    @property
    def batch_norm_group(self) -> int | None:
        """Return the rows that BatchNorm normalises together, or None for the whole notional batch."""
        return self._micro_batching.options.batch_norm_group

    @property
    def randomness(self) -> Randomness:
        """Return how the step's random numbers are drawn."""
        return self._micro_batching.options.randomness

    @property
    def noise_scale(self) -> float | None:
        """Return an estimate of the largest useful batch, or None until enough updates have run in several parts."""
        engine = self._micro_batching.fit_engine
        return None if engine is None else engine.noise_scale

    @property
    def stats(self) -> TrainerStats:
        """Return this rank's statistics of the running or latest `fit`, as they are now."""
        latest = self._micro_batching.engine
        split_dependent_logs = frozenset(() if latest is None else latest.modes.exactness.split_dependent_logs)
        engine = self._micro_batching.fit_engine
        if engine is None:
            return TrainerStats(split_dependent_logs=split_dependent_logs)
        stats = TrainerStats(
            units_seen=engine.units_seen,
            micro_batches=engine.micro_batches,
            gradient_norm=engine.gradient_norm,
            noise_scale=engine.noise_scale,
            audited_updates=status.audited_updates(engine, self.global_step),
            split_dependent_logs=split_dependent_logs | engine.modes.exactness.split_dependent_logs,
        )
        return stats if self._micro_batching.manual is None else self._micro_batching.manual.add_to(stats)

    @property
    def device_ids(self) -> list[int]:
        """Return the indices of this machine's devices. Under `hide_ranks`, the script gets only its own."""
        ids = super().device_ids
        return [ids[self.local_rank]] if self._micro_batching.is_hidden_from_caller() else ids

    @property
    def is_dry_run(self) -> bool:
        """Return whether this is the temporary trainer of a `probe` or `verify`, whose `fit` trains nothing."""
        return self._is_dry_run

    # These keep Lightning's signatures, which LightningCLI reads.
    fit = _checking_package(_calling_hook(lightning.Trainer.fit))
    validate = _checking_package(lightning.Trainer.validate)
    test = _checking_package(lightning.Trainer.test)

    def tighten_limits(
        self,
        *,
        memory_limit: int | str | None = None,
        max_micro_batch: float | None = None,
        equal_micro_batches: bool = False,
    ) -> None:
        """Apply each limit that is stricter than the trainer's own, and leave the others. Call it before `fit`."""
        options = self._micro_batching.options
        if memory_limit is not None:
            limit = parse_bytes(memory_limit)
            if self.memory_limit is None or limit < self.memory_limit:
                self.memory_limit = limit
        if max_micro_batch is not None:
            require_positive("max_micro_batch", max_micro_batch)
            if options.max_micro_batch is None or max_micro_batch < options.max_micro_batch:
                options.max_micro_batch = max_micro_batch
        if equal_micro_batches:
            options.equal_micro_batches = True

    def check_logged_value(self, name: str) -> None:
        """Name the logged value that is the run's objective. A later call replaces the name.

        If a step can only be cut in a way that may change it, `stats.split_dependent_logs` names it, even if it is
        logged after the step. Other logged values do not count towards `require_exact`.
        """
        self._micro_batching.options.objective_name = name

    def enable_rollback(self, failed_modes: Sequence[str] = ()) -> None:
        """Say that the caller answers a `LateAuditError` by taking the run back. Call it before `fit`.

        The caller then resumes from a checkpoint that is no later than the error's `audited_updates`, and passes its
        `failed_modes` here, so that they are not used again. Since no run is lost by it, the error is raised whenever
        a mode fails after unaudited updates: also under `require_exact=False`, and if something new explains it.
        """
        self._micro_batching.options.failed_modes = tuple(failed_modes)

    def hide_ranks(self) -> None:
        """Make the caller's own code see one device, and get that device's result on any number. Call it before `fit`.

        Its world size is then 1, its gathers and reductions return what they were given, and its hooks find all of a
        batch's rows. Barriers, broadcasts, `is_global_zero` and `all_gather_object` still reach the other ranks.
        """
        if self.world_size > 1 and sys.version_info < LOWEST_PYTHON_FOR_RANKS:
            raise UsageError(NEEDS_NEWER_PYTHON_FOR_RANKS)
        self._micro_batching.hide_ranks()

    def probe(self, model: LightningModule, data: Any = None) -> BatchPlan:
        """Return the plan that `fit(model, data)` would start with. Nothing is trained, logged or changed."""

        def make_plan(engine: Engine, step: StepRequest, notional: float) -> Planner:
            engine.planner.world_size = self.world_size
            engine.planner.probes_first = True
            run = engine.prepare(step, notional)
            mode = engine.modes.choose_without_training(run, self.world_size)
            engine.planner.set_mode(run.loader, mode, run.step_input.batch)
            return engine.planner

        self._probe_planner = self._dry_run(make_plan, model, data, self.world_size)
        self._micro_batching.fit_engine = self._micro_batching.manual = None
        assert self._probe_planner.plan is not None
        return self._probe_planner.plan

    def verify(self, model: LightningModule, data: Any = None) -> SplitCheckResult | None:
        """Compare the first update's gradient as planned and in smaller micro-batches. Nothing is changed.

        Print the result, or read its `split_invariant`. It is None if no two rows fit together.
        """

        def check(engine: Engine, step: StepRequest, notional: float) -> SplitCheckResult | None:
            engine.planner.probes_first = True
            return verify(engine, engine.prepare(step))

        return self._dry_run(check, model, data, world_size=1)

    def accumulate(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        """Do `loss = loss_fn(batch); self.manual_backward(loss)` a micro-batch at a time, under manual optimisation.

        `loss_fn` gets each micro-batch on the device, and returns what `training_step` would under automatic
        optimisation. The whole batch's gradient is added to the parameters, and its loss is returned.
        """
        return self._micro_batching.accumulate(loss_fn, batch)

    def all_gather_object(self, item: T) -> list[T]:
        """Return every rank's item, in rank order. All ranks must call it. Inside a step there is only one."""
        return self._micro_batching.all_gather_object(item)

    def gather_outputs(self, named: Mapping[Any, T] | Iterable[tuple[Any, T]]) -> dict[Any, T]:
        """Return every rank's outputs by name, sorted by name, with tensors on the host. All ranks must call it.

        Raises `UsageError` if two outputs have the same name.
        """
        own_pairs = list(named.items() if isinstance(named, Mapping) else named)
        engine = self._micro_batching.require_engine()
        on_host = [(name, containers.map_tensors(output, _copy_to_host)) for name, output in own_pairs]
        pairs: list[tuple[Any, T]] = []
        is_replicated = engine.hides_ranks or engine.has_replicated_steps(True) or engine.has_replicated_steps(False)
        for rank_pairs in engine.ranks.gather(on_host):
            # A step that ran on the whole batch has given every rank the same outputs.
            known = {name for name, _ in pairs} if is_replicated else set()
            pairs += [(name, output) for name, output in rank_pairs if name not in known]
        outputs = dict(sorted(pairs, key=itemgetter(0)))
        if len(outputs) < len(pairs):
            counts = Counter(name for name, _ in pairs)
            repeated = next(name for name, count in counts.items() if count > 1)
            raise UsageError(
                f"{repeated!r} names more than one output. Give each example its own name, and clear the collected "
                "outputs after each validation."
            )
        return outputs

    @property
    def _planner(self) -> Planner | None:
        """Return the planner of the latest `fit` or `probe`."""
        engine = self._micro_batching.fit_engine
        return self._probe_planner if engine is None else engine.planner

    def _dry_run(self, action: Action[T], model: LightningModule, data: Any, world_size: int) -> T:
        """Run `action` on the first batch in a temporary trainer, which has one device and this one's limits."""
        _refuse_other_package(model)
        dry_run = DryRun(action, data, world_size)
        device = self.strategy.root_device
        inherited = {name: value for name, value in self._lightning_arguments.items() if name in _DRY_RUN_ARGUMENTS}
        temporary = Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index or 0],
            callbacks=[dry_run],
            accumulate_grad_batches=accumulation.first_group_size(self),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **inherited,
        )
        temporary._is_dry_run = True
        temporary._micro_batching.options = replace(self._micro_batching.options, hides_ranks=False)
        return dry_run.run(temporary, model)


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
