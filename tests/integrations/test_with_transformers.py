"""The transformers `Trainer` on 2 ranks."""

import contextlib
import dataclasses
import functools
import math
import sys
from unittest import mock

import cases
import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import FSDPModule
from torch.utils.tensorboard import SummaryWriter
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from distclip import AutoClip, Norm, Split, Topology
from distclip.integrations.transformers import attach
from models import Regression, batch, fsdp2, mlp, overflow, weights
from own_rules import Damp
from ranks import gathered, in_cpu_job

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.transformers")]
LIMIT = 0.3
DATA = [{"inputs": row} for step in range(16) for row in batch(step, 0)]


class Watcher(TrainerCallback):
    def __init__(self):
        self.logs, self.weights, self.seen = [], [], []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen.append(nn.utils.get_total_norm([param.grad for param in model.parameters()]))

    def on_log(self, args, state, control, logs, **_):
        self.logs += [dict(logs)] if "grad_norm" in logs else []

    def on_step_end(self, args, state, control, model, **_):
        self.weights.append(weights(model))


class Overflowing(Trainer):
    overflows, spikes = (), False

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.batches = [*getattr(self, "batches", []), torch.cat(gathered(inputs["inputs"]))] if self.spikes else []
        factor = cases.boost(self.state.global_step) if self.spikes else 1
        return factor * super().compute_loss(model, inputs, *args, **kwargs)

    def training_step(self, model, *args):
        result = super().training_step(model, *args)
        if self.state.global_step in self.overflows:
            overflow(model)
        return result


def build(folder, rule=None, fused=False, options=(), **settings):
    model = Regression()
    settings.setdefault("lr_scheduler_type", "constant")
    settings = {"save_strategy": "no", "max_steps": 6, "logging_steps": 1, "disable_tqdm": True} | settings
    settings["report_to"] = []
    args = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)
    trainer = Overflowing(model, args, train_dataset=DATA, optimizers=(optimizer, None))
    trainer.add_callback(watcher := Watcher())
    if rule is not None:
        watcher.clipper = attach(trainer, rule(model.net) if rule is cases.combined else rule, **dict(options))
    return trainer, watcher


def in_float32(accelerator, model, **options):
    with mock.patch.object(accelerator, "native_amp", False):
        return type(accelerator).prepare_model(accelerator, model, **options)


def train(*args, resume=None, overflows=(), scaler=None, spikes=False, **settings):
    trainer, watcher = build(*args, **settings)
    if scaler is not None:  # accelerate makes one only for GPUs, and unscales only if it has made one.
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        trainer.accelerator.prepare_model = functools.partial(in_float32, trainer.accelerator)
    trainer.overflows, trainer.spikes, trainer.accelerator.scaler, watcher.trainer = overflows, spikes, scaler, trainer
    with mock.patch.object(TrainingArguments, "device", torch.device("cpu")):  # 4.57 cannot resume onto "cpu:0".
        trainer.train(resume)
    assert dist.get_world_size() == 2 and isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    return watcher


@in_cpu_job
def test_the_result_matches_the_frameworks_own_clipping(tmp_path):
    for accumulation, limit, scaled in [(1, 1.0, False), (2, 0, False), (2, LIMIT, True)]:
        settings = {"gradient_accumulation_steps": accumulation}
        own = train(tmp_path, max_grad_norm=LIMIT, scaler=GradScaler("cpu") if scaled else None, **settings)
        ours = train(
            tmp_path, Norm(LIMIT), max_grad_norm=limit, scaler=GradScaler("cpu") if scaled else None, **settings
        )
        torch.testing.assert_close((ours.weights, ours.seen), (own.weights, own.seen))
        assert ours.trainer.args.max_grad_norm == limit and len(ours.logs) == 6
        assert ours.trainer.state.log_history[:6] == [log | {"step": step} for step, log in enumerate(ours.logs, 1)]
        assert [log["grad_norm"] for log in ours.logs] == pytest.approx([log["grad_norm"] for log in own.logs], 1e-5)
        assert all(log["clip/clipped"] and log["clip/total_norm"] == log["grad_norm"] for log in ours.logs)
    # The Trainer's default of 1.0 must not clip beside the rule.
    with pytest.warns(UserWarning, match="limits nothing"):
        unlimited = train(tmp_path, Norm(None))
    torch.testing.assert_close(unlimited.weights, train(tmp_path, max_grad_norm=0).weights)


@in_cpu_job
def test_an_overflow_skips_the_step(tmp_path):
    expected = train(tmp_path, Norm(LIMIT), overflows=(0, 3))
    torch.testing.assert_close(expected.weights[0], weights(Regression()), rtol=0, atol=0)
    torch.testing.assert_close(expected.weights[3], expected.weights[2], rtol=0, atol=0)
    assert [log["clip/finite"] for log in expected.logs] == [0, 1, 1, 0, 1, 1]
    for fused in (False, True):
        scaler = GradScaler("cpu", init_scale=1024)
        found = train(tmp_path, Norm(LIMIT), fused, overflows=(0, 3), scaler=scaler)
        torch.testing.assert_close(found.weights, expected.weights)
        assert scaler.get_scale() == 256


@in_cpu_job
def test_state_is_resumed(tmp_path):
    unbroken = train(tmp_path, AutoClip(50), save_strategy="steps", save_steps=3)
    dist.barrier()
    resumed = train(tmp_path, AutoClip(50), resume=str(tmp_path / "checkpoint-3"))
    thresholds = [[log["clip/threshold"] for log in run.logs[-3:]] for run in (resumed, unbroken)]
    assert len(resumed.logs) == 3 and thresholds[0] == thresholds[1] and all(map(math.isfinite, thresholds[0]))
    dist.barrier()
    (tmp_path / "checkpoint-3" / "distclip_state.pt").write_bytes(b"PK")
    dist.barrier()
    with pytest.raises(ValueError, match="truncated"):
        train(tmp_path, AutoClip(50), resume=str(tmp_path / "checkpoint-3"))


@in_cpu_job
def test_conflicts_say_what_to_change(tmp_path):
    with pytest.raises(ValueError, match="set max_grad_norm=0"):
        build(tmp_path, AutoClip(), max_grad_norm=0.5)
    for partly in ("Groups({'head': ('net.4.*', 0.5)})", "AdaGC(max_norm=0.5)"):
        with pytest.raises(ValueError, match="set max_grad_norm=0"):
            build(tmp_path, partly, max_grad_norm=0.5)
    with pytest.raises(ValueError, match="already"):
        attach(build(tmp_path, Norm(0.5), max_grad_norm=0.5)[0], Norm(1))


@in_cpu_job
def test_the_scheduler_holds_on_a_skipped_step(tmp_path):
    for scaler in (None, GradScaler("cpu")):
        logs = train(tmp_path, Norm(LIMIT), overflows=(1, 2), scaler=scaler, lr_scheduler_type="linear").logs
        rates = [0.05 * left / 6 for left in (6, 5, 5, 5, 4, 3)]
        assert [log["learning_rate"] for log in logs] == pytest.approx(rates)


@in_cpu_job
def test_topology_and_on_nonfinite_are_passed_on(tmp_path):
    stages = Topology(pipeline=dist.group.WORLD)  # Each replica now counts as a stage.
    own = train(tmp_path, max_steps=1).logs[0]["grad_norm"]
    ours = train(tmp_path, Norm(LIMIT), max_steps=1, options={"topology": stages}).logs[0]["grad_norm"]
    assert ours == pytest.approx(2**0.5 * own, rel=1e-5)
    with pytest.raises(RuntimeError, match="non-finite"):
        train(tmp_path, Norm(LIMIT), overflows=(1,), options={"on_nonfinite": "raise"})


@in_cpu_job
def test_resuming_without_the_rules_state_warns_and_starts_afresh(tmp_path):
    train(tmp_path, save_strategy="steps", save_steps=3, max_steps=3)
    dist.barrier()
    with pytest.warns(UserWarning, match="starts afresh"):
        first = train(tmp_path, AutoClip(50), resume=str(tmp_path / "checkpoint-3")).logs[0]
    assert first["clip/threshold"] == first["grad_norm"]


@in_cpu_job
def test_a_trainer_that_cannot_be_served_is_refused(tmp_path):
    trainer, _ = build(tmp_path)
    with pytest.raises(TypeError, match="Trainer"):
        attach(trainer.model, Norm(1))
    package = sys.modules["transformers"]
    actual = package.__version__
    for package.__version__ in ("4.56.2", "6.0.0.dev0"):
        with pytest.raises(RuntimeError, match=r"transformers>=4\.57,<6"):
            attach(trainer, Norm(1))
    package.__version__ = actual.partition(".")[0] + ".99.0" if hasattr(Trainer, "_get_grad_norm") else actual
    attach(build(tmp_path)[0], Norm(1))
    del Trainer._load_optimizer_and_scheduler
    with pytest.raises(RuntimeError, match=r"has no _load_optimizer_and_scheduler.*transformers>=4\.57,<6"):
        attach(trainer, Norm(1))
    trainer.accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(ValueError, match="DeepSpeed"):
        attach(trainer, Norm(1))


@in_cpu_job
def test_a_second_run_starts_the_rule_afresh(tmp_path):
    trainer, watcher = build(tmp_path, AutoClip(50), max_steps=3)
    trainer.train()
    trainer.train()
    is_alone_in_its_window = [log["clip/threshold"] == log["grad_norm"] for log in watcher.logs]
    assert is_alone_in_its_window[:2] == is_alone_in_its_window[3:5] == [True, False]


@pytest.mark.parametrize(("scaled", "fused"), [(False, False), (True, True)])
@in_cpu_job
def test_combined_rules_skip_a_spike_after_resuming(scaled, fused, tmp_path):
    def run(**settings):
        scaler = GradScaler("cpu", init_scale=1024) if scaled else None
        return train(tmp_path, cases.combined, fused, scaler=scaler, spikes=True, options={"history": 9}, **settings)

    unbroken = run(save_strategy="steps", save_steps=cases.SAVED)
    dist.barrier()
    resumed = run(resume=str(tmp_path / f"checkpoint-{cases.SAVED}"))
    expected, norms = cases.expected_run(unbroken.trainer.batches)
    heads = [cases.total(each, cases.HEAD) for each in norms]
    for watcher, start in [(unbroken, 0), (resumed, cases.SAVED)]:
        torch.testing.assert_close(watcher.weights[-1], expected, rtol=1e-4, atol=1e-5)
        assert [log["clip/head/total_norm"] for log in watcher.logs] == pytest.approx(heads[start:], rel=1e-4)
        assert [log["clip/skipped"] for log in watcher.logs] == [step == cases.SPIKE for step in range(start, 6)]
        assert watcher.trainer.lr_scheduler.last_epoch == cases.STEPS - 1 and watcher.clipper.skipped_steps == 1
        assert watcher.clipper.history.worst_step == cases.SPIKE + 1
        assert watcher.clipper.history.norms(cases.SPIKE + 1) == pytest.approx(cases.in_net(norms[cases.SPIKE]), 1e-3)
        assert not scaled or watcher.trainer.accelerator.scaler.get_scale() == 1024


@in_cpu_job
def test_state_that_differs_between_ranks_is_refused(tmp_path):
    for topology in cases.scattered_topologies():
        with pytest.raises(ValueError, match="saves only one rank's"):
            build(tmp_path, Damp(), options={"topology": topology})


@in_cpu_job
def test_a_state_loaded_before_training_is_kept(tmp_path):
    saved = train(tmp_path, AutoClip(50), max_steps=2).clipper.state_dict()
    trainer, watcher = build(tmp_path, AutoClip(50), max_steps=1)
    watcher.clipper.load_state_dict(saved)
    trainer.train()
    assert watcher.clipper.state_dict()["history"].count_nonzero() == 3


@in_cpu_job
def test_optimizers_that_step_in_the_backward_pass_are_refused(tmp_path):
    for name in ("galore_adamw_layerwise", "apollo_adamw_layerwise", "lomo", "adalomo"):
        trainer, _ = build(tmp_path, optim=name)
        trainer.optimizer = None
        with pytest.raises(ValueError, match=f"optim='{name}' steps during the backward pass"):
            attach(trainer, Norm(1))
    for kind, name in [(LayerWiseDummyOptimizer, "layer-wise"), (cases.Lomo, "LOMO")]:
        trainer, watcher = build(tmp_path, Norm(1))
        trainer.optimizer = kind(list(trainer.model.parameters()), lr=0.1)
        trainer.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(trainer.optimizer)
        with pytest.raises(ValueError, match=name):
            trainer.train()
        assert not watcher.seen


@in_cpu_job
def test_tensor_parallelism_that_shows_no_cuts_is_refused(tmp_path):
    Trainer._get_grad_norm = Trainer._clip_grad_norm = None  # so that any release can stand for any other
    for version, size, is_declared, is_refused in [
        ("5.1.0", 2, False, True),
        ("5.15.2", 2, False, True),
        ("5.15.2", 2, True, False),
        ("5.15.2", 1, False, False),
        ("5.0.0", 2, False, False),
        ("5.16.0", 2, False, False),
    ]:
        trainer, _ = build(tmp_path)
        trainer.model.net._tp_size = size
        topology = Topology(splits=[Split(trainer.model.net[0], dist.group.WORLD, 0)] * is_declared)
        with (
            mock.patch.object(sys.modules["transformers"], "__version__", version),
            pytest.raises(ValueError, match="tensor parallelism") if is_refused else contextlib.nullcontext(),
        ):
            attach(trainer, Norm(1), topology=topology)


@in_cpu_job
def test_a_spike_between_two_log_lines_is_in_the_second(tmp_path):
    watcher = train(tmp_path, cases.combined, spikes=True, logging_steps=3, options={"history": 9, "by_rank": True})
    totals = [cases.total(each) for each in cases.expected_run(watcher.trainer.batches)[1]]
    for log, norms, skips in zip(watcher.trainer.state.log_history, (totals[:3], totals[3:]), (0, 1), strict=False):
        found = [log["grad_norm"], *(log[f"clip/{n}"] for n in ("largest_norm", "mean_norm", "steps", "skipped"))]
        assert found == pytest.approx([norms[-1], max(norms), sum(norms) / 3, 3, skips], rel=1e-4)
    expected = cases.own_norms(mlp(), watcher.trainer.batches[0])
    assert watcher.clipper.history.by_rank(1) == pytest.approx(expected, rel=1e-5)


@in_cpu_job
def test_the_history_in_hand_follows_a_second_run(tmp_path):
    trainer, watcher = build(tmp_path, Norm(LIMIT), max_steps=3, logging_steps=2, options={"history": 9})
    history = watcher.clipper.history
    trainer.train()
    trainer.args.max_steps = 2
    trainer.train()
    assert history is watcher.clipper.history and history.next_step == 3 and watcher.logs[-1]["clip/steps"] == 2
    assert cases.total(history.norms(2)) == pytest.approx(watcher.logs[-1]["grad_norm"], rel=1e-5)
    with pytest.raises((IndexError, ValueError), match="3"):
        history.norms(3)


@dataclasses.dataclass
class ClippingArguments:
    clip_rule: str = "Norm(1.0)"


@in_cpu_job
def test_a_rule_from_the_command_line_finds_its_groups_after_fsdp2_has_wrapped(tmp_path):
    text = "Groups({'head': ('net.4.*', Norm(0.01))}, rest=AGC(0.01, exclude='net.0.*'))"
    (arguments,) = HfArgumentParser(ClippingArguments).parse_args_into_dataclasses(["--clip_rule", text])
    expected = train(tmp_path, arguments.clip_rule, max_steps=2).logs
    trainer, watcher = build(tmp_path, arguments.clip_rule, max_steps=2)
    trainer.remove_callback(watcher)

    def shard(model, **_):  # as accelerate's plugin does inside train(), on a GPU
        fsdp2(model.net)
        trainer.optimizer.param_groups[0]["params"] = list(model.parameters())
        return model

    trainer.accelerator.prepare_model = shard
    trainer.train()
    assert isinstance(trainer.model_wrapped.net, FSDPModule) and dist.get_world_size() == 2
    for found, wanted in zip(trainer.state.log_history[:2], expected, strict=True):
        for name in ("clip/head/total_norm", "clip/head/scale", "clip/rest/total_norm"):
            assert found[name] == pytest.approx(wanted[name], rel=1e-4)


@in_cpu_job
def test_each_layers_norm_reaches_tensorboard(tmp_path):
    trainer, _ = build(tmp_path, Norm(LIMIT), options={"log_depth": 2}, max_steps=4, logging_steps=2)
    trainer.add_callback(TensorBoardCallback(SummaryWriter(tmp_path / f"board{dist.get_rank()}")))
    trainer.train()
    if dist.get_rank() == 0:
        layers = [f"train/clip/norm/net.{place}" for place in (0, 2, 3, 4)]
        cases.assert_layers_add_up(
            EventAccumulator(str(tmp_path / "board0")).Reload(), layers, [2, 4], "train/grad_norm"
        )


@in_cpu_job
def test_a_run_resumes_with_another_rule(tmp_path):
    train(tmp_path, Norm(LIMIT), overflows=(1,), save_strategy="steps", save_steps=3, max_steps=3)
    dist.barrier()
    with pytest.warns(UserWarning, match="saved with Norm, not AutoClip"):
        resumed = train(tmp_path, "AutoClip(50)", resume=str(tmp_path / "checkpoint-3"), max_steps=4)
    assert resumed.logs[0]["clip/threshold"] == resumed.logs[0]["grad_norm"] and resumed.clipper.skipped_steps == 1


@in_cpu_job
def test_the_trainers_own_limit_is_kept_or_its_loss_is_warned_of(tmp_path):
    for rule in (
        "SkipSpikes",
        "Chain(Value(inf), AGC(inf), AutoClip(100), ZClip(z_threshold=inf, max_norm=None), inf)",
    ):
        with pytest.warns(UserWarning, match=r"limits nothing.*max_grad_norm=1.0"):
            build(tmp_path, rule)
        build(tmp_path, rule, max_grad_norm=0)
    logs = train(tmp_path, "Chain(SkipSpikes, Norm(0.3))", max_grad_norm=0.3, max_steps=1).logs
    assert logs[0]["clip/threshold"] == pytest.approx(0.3)


@in_cpu_job
def test_a_loop_that_goes_around_the_clipper_is_refused(tmp_path):
    class OwnLoop(Trainer):
        def train(self):
            torch.optim.SGD(mlp().parameters(), 1).step()  # Another model's step is no cause.
            optimizer = torch.optim.SGD(self.model.parameters(), 1)
            for param in self.model.parameters():
                param.grad = torch.zeros_like(param)
            optimizer.step()  # Nor is the step on zeros that loads a distributed checkpoint.
            param.grad += 1
            with pytest.raises(RuntimeError, match="loop of its own"):
                optimizer.step()
            return optimizer

    trainer = OwnLoop(Regression(), TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
    attach(trainer, Norm(1))
    trainer.train().step()  # Outside train(), torch's global hook is off again.
