"""Lightning on 2 ranks."""

import importlib
import math
import sys
import types

import cases
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.utils.data import DataLoader

from distclip import AGC, AutoClip, Norm, Topology
from distclip.integrations import _lightning
from distclip.integrations.lightning import ClipCallback
from models import batch, everyones_batch, fsdp1, fsdp2, loss, mlp, overflow, weights
from own_rules import Damp
from ranks import in_cpu_job
from rule_oracles import autoclip_oracle

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.lightning")]
LIMIT = 0.3
LENIENT = "ddp_find_unused_parameters_true"
QUIET = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
HAS_FSDP2 = hasattr(lightning.pytorch.strategies, "ModelParallelStrategy")  # from 2.3 on


class Task(lightning.LightningModule):
    def __init__(self, fused=False, overflows=(), idle=()):
        super().__init__()
        self.net, self.fused, self.overflows, self.idle, self.step = mlp(), fused, overflows, idle, None

    def configure_model(self):
        if type(self.trainer.strategy).__name__ == "ModelParallelStrategy":
            fsdp2(self.net, self.device_mesh["data_parallel"])

    def training_step(self, step):
        self.step = step
        with torch.autocast("cpu", enabled=False):  # Scaled runs are compared with float32 ones.
            return None if step in self.idle else loss(self.net, batch(step, self.global_rank))

    def on_after_backward(self):
        if self.step in self.overflows and (self.global_rank == 1 or type(self.trainer.strategy) is DDPStrategy):
            overflow(self.trainer.strategy.model)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), 0.05, momentum=0.9, fused=self.fused)


class TwoOptimizers(Task):
    def __init__(self, own_clipping):
        super().__init__()
        self.automatic_optimization, self.own_clipping = False, own_clipping

    def training_step(self, step):
        for optimizer in self.optimizers():  # As in a GAN: the other half is frozen, and keeps its old gradients.
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(step) + self.loose.sum())
            if self.own_clipping:
                self.clip_gradients(optimizer, LIMIT, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        self.loose = torch.ones(3, requires_grad=True)  # in an optimizer, but not in the module
        shares = [*self.net[:2].parameters(), self.loose], self.net[2:].parameters()
        return [torch.optim.SGD(share, 0.05) for share in shares]


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        """Not kept."""

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics | {"step": step})


def train(task, rule=None, steps=range(6), resume=None, options=(), **settings):
    callbacks = [] if rule is None else [ClipCallback(rule, **dict(options))]
    trainer = lightning.Trainer(
        **QUIET | {"strategy": "ddp", "max_epochs": 1, "log_every_n_steps": 1, "callbacks": callbacks} | settings,
        accelerator="cpu",
        devices=2,
        logger=Memory(),
        use_distributed_sampler=False,
    )
    trainer.fit(task, DataLoader(list(steps), batch_size=None), ckpt_path=resume)
    assert dist.get_world_size() == 2
    if isinstance(trainer.strategy, FSDPStrategy):
        assert isinstance(trainer.strategy.model, FullyShardedDataParallel)
        return weights(trainer.strategy.model), trainer
    assert isinstance(task.net, FSDPModule) != (type(trainer.strategy) is DDPStrategy)
    return weights(task.net), trainer


class FSDPOnCPU(FSDPStrategy):
    """The real one names its device by a GPU's index, here and in its barrier."""

    def __init__(self, **options):
        super().__init__(**options)
        _AcceleratorConnector._check_strategy_and_fallback = lambda _: None  # In 2.2 it refuses subclasses on CPU too.

    def _setup_model(self, model):
        return fsdp1(model, **self.kwargs)

    def barrier(self, name=None):
        dist.barrier()


def sharded():
    strategies = [FSDPOnCPU(), FSDPOnCPU(use_orig_params=False)]
    if HAS_FSDP2:
        strategies.append(lightning.pytorch.strategies.ModelParallelStrategy(2, 1))
    return strategies


def scaled():
    return MixedPrecision("16-mixed", "cpu", GradScaler("cpu", init_scale=1024))


@in_cpu_job
def test_the_result_matches_the_frameworks_own_clipping():
    for accumulation in (1, 2):
        expected, _ = train(Task(), gradient_clip_val=LIMIT, accumulate_grad_batches=accumulation)
        for strategy in ["ddp"] if accumulation == 1 else ["ddp", *sharded()]:
            found, trainer = train(Task(), Norm(LIMIT), strategy=strategy, accumulate_grad_batches=accumulation)
            torch.testing.assert_close(found, expected)
            assert len(trainer.logger.rows) == 6 // accumulation
            assert all(row["clip/clipped"] and row["grad_norm"] > 1 for row in trainer.logger.rows)


@in_cpu_job
def test_with_a_scaler_the_result_matches_the_frameworks_own_clipping():
    expected, _ = train(Task(), gradient_clip_val=LIMIT, accumulate_grad_batches=2, plugins=scaled())
    torch.testing.assert_close(train(Task(), Norm(LIMIT), accumulate_grad_batches=2, plugins=scaled())[0], expected)


@in_cpu_job
def test_the_logged_norm_is_unscaled():
    twin = mlp()
    loss(twin, torch.cat([batch(0, 0), batch(0, 1)])).backward()
    first = train(Task(), Norm(LIMIT), range(1), plugins=scaled())[1].logger.rows[0]
    assert first["grad_norm"] == pytest.approx(nn.utils.clip_grad_norm_(twin.parameters(), 1).item(), rel=1e-5)


@in_cpu_job
def test_each_optimizer_is_clipped_by_itself():
    found, trainer = train(TwoOptimizers(own_clipping=False), Norm(LIMIT), strategy=LENIENT)
    torch.testing.assert_close(found, train(TwoOptimizers(own_clipping=True), strategy=LENIENT)[0])
    assert trainer.callback_metrics["grad_norm"] != trainer.callback_metrics["grad_norm_1"]
    task = TwoOptimizers(own_clipping=False)
    found, _ = train(task, AGC(1e-9, exclude=task.net[4]), strategy=LENIENT)
    moved = [not torch.allclose(*pair) for pair in zip(found, weights(mlp()), strict=True)]
    assert moved == [False] * 6 + [True] * 2


@in_cpu_job
def test_an_overflow_skips_the_step():
    expected, _ = train(Task(), steps=[1, 2, 4, 5], gradient_clip_val=LIMIT)
    for strategy in sharded()[1:]:
        torch.testing.assert_close(train(Task(overflows=(0, 3)), Norm(LIMIT), strategy=strategy)[0], expected)
    for fused in (False, True):
        torch.testing.assert_close(train(Task(fused, (0, 3)), Norm(LIMIT))[0], expected)
        found, trainer = train(Task(fused, (0, 3)), Norm(LIMIT), plugins=scaled())
        torch.testing.assert_close(found, expected)
        assert trainer.precision_plugin.scaler.get_scale() == 256


@in_cpu_job
def test_a_batch_without_a_loss_leaves_the_scaler_alone():
    results = []
    for task, steps in [(Task(idle=(1,)), range(3)), (Task(), [0, 2])]:
        # DDP itself cannot take such a batch.
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, plugins=scaled(), devices=1)
        trainer.callbacks.append(ClipCallback(Norm(LIMIT)))
        trainer.fit(task, DataLoader(list(steps), batch_size=None))
        results.append(weights(task.net))
    torch.testing.assert_close(*results)


@in_cpu_job
def test_state_is_resumed(tmp_path):
    _, unbroken = train(Task(), AutoClip(50), max_epochs=2)
    train(Task(), AutoClip(50))[1].save_checkpoint(tmp_path / "first.ckpt")
    _, resumed = train(Task(), AutoClip(50), max_epochs=2, resume=tmp_path / "first.ckpt")
    thresholds = [[row["clip/threshold"] for row in trainer.logger.rows] for trainer in (resumed, unbroken)]
    assert thresholds[0] == thresholds[1][6:] and all(map(math.isfinite, thresholds[0]))
    with pytest.warns(match="saved with AutoClip.*starts afresh"):
        train(Task(), Norm(1), resume=tmp_path / "first.ckpt")


@in_cpu_job
def test_conflicts_say_what_to_change():
    class ClipsItself(Task):
        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, 1.0)

    with pytest.raises(ValueError, match="remove gradient_clip_val"):
        train(Task(), Norm(1), gradient_clip_val=1.0)
    with pytest.raises(ValueError, match="remove that method"):
        train(ClipsItself(), Norm(1))


def logged(trainer, name):
    return [row[name] for row in trainer.logger.rows]


@in_cpu_job
def test_every_optimizers_state_is_resumed(tmp_path):
    def two(**settings):
        return train(TwoOptimizers(own_clipping=False), AutoClip(50), range(4), strategy=LENIENT, **settings)[1]

    two().save_checkpoint(tmp_path / "first.ckpt")
    unbroken, resumed = two(max_epochs=2), two(max_epochs=2, resume=tmp_path / "first.ckpt")
    for suffix in ("", "_1"):
        expected = list(autoclip_oracle(logged(unbroken, "grad_norm" + suffix), 50, 100))[4:]
        assert logged(resumed, "clip/threshold" + suffix) == pytest.approx(expected, rel=1e-5)


@in_cpu_job
def test_topology_is_passed_on_for_every_optimizer_and_after_resuming(tmp_path):
    def two(**settings):
        return train(TwoOptimizers(own_clipping=False), Norm(None), range(1), strategy=LENIENT, **settings)[1]

    options = {"topology": Topology(pipeline=dist.group.WORLD)}  # Each replica now counts as a stage.
    plain, fresh = two(max_epochs=2), two(options=options)
    fresh.save_checkpoint(tmp_path / "first.ckpt")
    resumed = two(options=options, max_epochs=2, resume=tmp_path / "first.ckpt")
    for name in ("grad_norm", "grad_norm_1"):
        expected = [2**0.5 * norm for norm in logged(plain, name)]
        assert logged(fresh, name) + logged(resumed, name) == pytest.approx(expected, rel=1e-5)


@in_cpu_job
def test_on_nonfinite_is_passed_on():
    task = Task(overflows=(1,))
    with pytest.raises(RuntimeError, match="non-finite"):
        train(task, Norm(LIMIT), options={"on_nonfinite": "raise"})
    assert task.step == 1


@in_cpu_job
def test_gradients_are_back_after_a_skipped_step():
    seen = []

    class Looks(Task):
        def on_train_batch_end(self, *_):
            seen.append([bool(param.grad.isfinite().all()) for param in self.parameters()])

    train(Looks(overflows=(0,)), Norm(LIMIT), range(2))
    assert seen == [[False] + [True] * 7, [True] * 8]


@in_cpu_job
def test_another_run_starts_the_rule_afresh_and_a_longer_one_goes_on():
    callback, counts = ClipCallback(AutoClip()), []
    settings = dict(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
    first, second = (lightning.Trainer(**settings) for _ in range(2))
    for trainer, epochs in [(first, 1), (first, 2), (second, 1)]:
        trainer.callbacks, trainer.fit_loop.max_epochs = [callback], epochs
        trainer.fit(Task(), DataLoader([0, 1], batch_size=None))
        counts.append(callback.state_dict()["clippers"][0]["history"].count_nonzero())
    assert counts == [2, 4, 2]


class Spiky(Task):
    """Takes the batches in turn, whatever the epoch."""

    def training_step(self, _):
        return cases.boost(self.global_step) * super().training_step(self.global_step)


@pytest.mark.parametrize(
    ("strategy", "scales", "fused"),
    [
        ("ddp", True, False),
        ("ddp", True, True),
        pytest.param("fsdp2", False, False, marks=cases.at_least("lightning", "2.3", "FSDP2")),
    ],
)
@in_cpu_job
def test_combined_rules_skip_a_spike_after_resuming(strategy, scales, fused, tmp_path):
    def run(**settings):
        task = Spiky(fused)
        settings |= {"strategy": "ddp" if strategy == "ddp" else sharded()[-1], "plugins": scaled() if scales else None}
        return train(task, cases.combined(task.net), range(cases.SAVED), options={"history": 9}, **settings)

    expected, norms = cases.expected_run(map(everyones_batch, range(cases.STEPS)))
    run()[1].save_checkpoint(tmp_path / "first.ckpt")
    found, trainer = run(max_epochs=2, resume=tmp_path / "first.ckpt")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    heads = [cases.total(each, cases.HEAD) for each in norms[cases.SAVED :]]
    assert logged(trainer, "clip/head/total_norm") == pytest.approx(heads, rel=1e-4)
    assert logged(trainer, "clip/skipped") == [0, 1, 0]
    history = trainer.callbacks[0].history
    assert history.worst_step == logged(trainer, "step")[1] == cases.SPIKE
    assert history.norms(cases.SPIKE) == pytest.approx(cases.in_net(norms[cases.SPIKE]), rel=1e-3)
    assert not scales or trainer.precision_plugin.scaler.get_scale() == 1024


@in_cpu_job
def test_what_cannot_be_served_is_refused():
    for topology in cases.scattered_topologies():
        with pytest.raises(ValueError, match="saves only one rank's"):
            ClipCallback(Damp(), topology=topology)
    task = Task()
    task.configure_optimizers = lambda: cases.Lomo(task.parameters(), 0.1)
    with pytest.raises(ValueError, match="LOMO"):
        train(task, Norm(1))
    task = Task()
    cases.step_in_hooks(task)
    with pytest.raises(ValueError, match="a hook on each parameter"):
        lightning.Trainer(barebones=True, devices=1, max_steps=1, callbacks=ClipCallback(Norm(1))).fit(task, [0])
    task = Task()
    task.net._tp_size, sys.modules["transformers"] = 2, types.SimpleNamespace(__version__="5.5.4")
    with pytest.raises(ValueError, match="tensor parallelism"):
        train(task, Norm(1))
    for lightning.__version__ in ("2.1.4", "3.0.0"):
        with pytest.raises(RuntimeError, match=r"supports lightning>=2\.2,<3"):
            train(Task(), Norm(1))


@pytest.mark.parametrize(
    ("package", "absent"),
    [("pytorch_lightning", None), ("pytorch_lightning", "lightning"), ("lightning.pytorch", "pytorch_lightning")],
)
@in_cpu_job
def test_either_package_serves_alone_or_beside_the_other(package, absent):
    callback_class, pl = ClipCallback, importlib.import_module(package)
    if absent is not None:
        sys.modules.update({name: None for name in [absent, *sys.modules] if name.partition(".")[0] == absent})
        importlib.reload(sys.modules["distclip.integrations._lightning"])
        callback_class = importlib.reload(sys.modules["distclip.integrations.lightning"]).ClipCallback
        assert absent not in [kind.__module__.partition(".")[0] for kind in callback_class.__mro__]

    class Either(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, step):
            with torch.autocast("cpu", enabled=False):
                return loss(self.net, batch(step, 0))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    results = []
    for settings in ({"gradient_clip_val": LIMIT}, {"callbacks": callback_class(Norm(LIMIT))}):
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", GradScaler("cpu"))
        settings |= QUIET | {"logger": False, "plugins": plugin, "accumulate_grad_batches": 2}
        trainer = pl.Trainer(accelerator="cpu", devices=1, max_epochs=1, **settings)
        trainer.fit(task := Either(), DataLoader(list(range(4)), batch_size=None))
        results.append(weights(task))
    torch.testing.assert_close(*results)
    assert trainer.callback_metrics["grad_norm"] > LIMIT


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1"])
@in_cpu_job
def test_a_spike_between_two_rows_is_in_the_second(strategy):
    task, options = Spiky(), {"history": 9, "by_rank": True}
    strategy = FSDPOnCPU() if strategy == "fsdp1" else strategy
    found, trainer = train(task, cases.combined(task.net), options=options, log_every_n_steps=3, strategy=strategy)
    expected, norms = cases.expected_run(map(everyones_batch, range(cases.STEPS)))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    totals = [cases.total(each) for each in norms]
    for row, norms, skips in zip(trainer.logger.rows, (totals[:3], totals[3:]), (0, 1), strict=True):
        found = [row["grad_norm"], *(row[f"clip/{n}"] for n in ("largest_norm", "mean_norm", "steps", "skipped"))]
        assert found == pytest.approx([norms[-1], max(norms), sum(norms) / 3, 3, skips], rel=1e-4)
    expected = cases.own_norms(mlp(), everyones_batch(0))
    assert trainer.callbacks[0].history.by_rank(0) == pytest.approx(expected, rel=1e-5)


@in_cpu_job
def test_accumulation_loses_no_step_of_the_metrics():
    _, trainer = train(Task(), Norm(LIMIT), range(8), log_every_n_steps=2, accumulate_grad_batches=2)
    assert logged(trainer, "clip/steps") == [2, 2] and logged(trainer, "clip/clipped_fraction") == [1, 1]


@in_cpu_job
def test_each_optimizer_has_a_history_with_the_steps_of_the_logs():
    task = TwoOptimizers(own_clipping=False)
    _, trainer = train(task, Norm(LIMIT), range(3), options={"history": 9}, strategy=LENIENT)
    for clipper, suffix in zip(trainer.callbacks[0].clippers, ("", "_1"), strict=True):
        found = [cases.total(clipper.history.norms(step)) for step in logged(trainer, "step")]
        assert found == pytest.approx(logged(trainer, "grad_norm" + suffix), rel=1e-5)
        assert logged(trainer, "clip/steps" + suffix) == [1, 1, 1]


class Sloped(lightning.LightningModule):
    """The gradient's norm is the batch's number. It logs values of its own, and notes each name that is logged."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.names, self.seen = [], []

    def log(self, name, *args, **kwargs):
        self.names.append(name)
        super().log(name, *args, **kwargs)

    def training_step(self, slope):
        self.log("slope", slope)
        return self.weight * slope

    def validation_step(self, slope):
        self.log("validation", slope, on_step=True, on_epoch=False)

    def on_before_optimizer_step(self, optimizer):
        self.log("own", 0.0)

    def on_train_batch_end(self, *_):
        self.seen.append(dict(self.trainer.callback_metrics))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


SLOPES = [5.0, 1.0, 9.0, 3.0]


def train_alone(task, *callbacks, **settings):
    settings = QUIET | {"max_epochs": 2, "log_every_n_steps": 3, "limit_val_batches": 0} | settings
    callbacks = [ClipCallback(Norm(2)), *callbacks]
    trainer = lightning.Trainer(accelerator="cpu", devices=1, logger=Memory(), callbacks=callbacks, **settings)
    trainer.fit(task, DataLoader(SLOPES, batch_size=None), DataLoader([0.0], batch_size=None))
    return trainer


@in_cpu_job
def test_callbacks_see_each_steps_report_and_loggers_that_of_their_step():
    task = Sloped()
    trainer = train_alone(task, limit_val_batches=1, val_check_interval=2)
    assert [seen["grad_norm"].item() for seen in task.seen] == SLOPES * 2
    assert [seen["clip/clipped"].item() for seen in task.seen] == [1, 0, 1, 1] * 2
    assert {seen["clip/clipped"].dtype for seen in task.seen} == {torch.float32}
    rows = [row for row in trainer.logger.rows if "validation" not in row]
    found = [[row[name] for name in ("step", "grad_norm", "clip/steps", "clip/mean_norm")] for row in rows]
    assert found == [[2, 9, 3, 5], [5, 1, 3, 3]]


@in_cpu_job
def test_the_row_of_an_epochs_first_batch_has_the_report():
    assert logged(train_alone(Sloped(), log_every_n_steps=1), "grad_norm") == SLOPES * 2


@in_cpu_job
def test_checkpoints_and_early_stopping_can_monitor_a_step_without_a_row(tmp_path):
    best = ModelCheckpoint(tmp_path / str(dist.get_rank()), monitor="grad_norm", every_n_train_steps=1)
    stopping = EarlyStopping("grad_norm", stopping_threshold=4)
    trainer = train_alone(Sloped(), best, stopping, enable_checkpointing=True)
    assert best.best_model_score == 1 and best.best_model_path.endswith("step=2.ckpt")
    assert trainer.global_step == 4


@in_cpu_job
def test_a_row_that_a_later_callback_causes_has_its_steps_report():
    class Stops(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 4

    assert logged(train_alone(Sloped(), Stops()), "grad_norm") == [9, 3]


@in_cpu_job
def test_lightnings_slow_log_is_called_once_in_an_epoch():
    task = Sloped()
    train_alone(task, log_every_n_steps=1)
    assert task.names.count("grad_norm") == task.names.count("clip/steps") == 2


@in_cpu_job
def test_a_step_that_takes_the_loaders_iterator_is_logged():
    class Fetches(Sloped):
        on_before_optimizer_step = lightning.LightningModule.on_before_optimizer_step

        def training_step(self, dataloader_iter):
            return self.weight * next(dataloader_iter)[0]

    with pytest.warns(match="dataloader_iter"):
        assert logged(train_alone(Fetches()), "grad_norm") == [9, 1]


@in_cpu_job
def test_logging_reads_no_value_in_a_step_without_a_row():
    class Unreadable(Sloped):
        def on_train_batch_start(self, *_):
            """A meta tensor raises when it is read."""
            _lightning.log(self, {"unread": torch.ones((), device="meta")})

        def on_train_end(self):
            """Lightning would copy the values to the CPU at the end."""
            self.trainer._results.clear()
            self.trainer._logger_connector.reset_metrics()

    task = Unreadable()
    train_alone(task, log_every_n_steps=50)
    assert [seen["unread"].is_meta for seen in task.seen] == [True] * 8


@in_cpu_job
def test_each_step_clips_the_parameters_that_the_optimizer_has_then():
    class Grows(Sloped):
        def training_step(self, slope):
            if self.global_step == 1:
                self.late = nn.Parameter(torch.zeros(()))
            if self.global_step == 2:
                self.trainer.optimizers[0].add_param_group({"params": [self.late]})
            return (self.weight + getattr(self, "late", 0)) * slope

    task = Grows()
    train_alone(task, max_epochs=1)
    expected = [5, 1, 9 * 2**0.5, 3 * 2**0.5]
    assert [seen["grad_norm"].item() for seen in task.seen] == pytest.approx(expected)


@in_cpu_job
def test_the_history_has_the_models_order_whatever_the_optimizers():
    task = Task()
    task.configure_optimizers = lambda: torch.optim.SGD([*task.parameters()][:: -1 if dist.get_rank() else 1], 0.05)
    _, trainer = train(task, Norm(LIMIT), range(1), options={"history": 1})
    assert [*trainer.callbacks[0].history.norms()] == [name for name, _ in task.named_parameters()]
