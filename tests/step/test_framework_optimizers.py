"""A `Clipper` takes accelerate's, Fabric's and Lightning's optimizers as users hold them."""

import copy
import itertools

import pytest
import torch
from torch.amp import GradScaler

from distclip import Clipper, Norm
from optimizers import NANS, ONES, in_accelerate, in_fabric, weight, zero_layer
from ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.preload("accelerate", "lightning")]
alone = on_ranks(1, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


@alone
def test_accelerates_accumulation_changes_and_counts_nothing():
    for call in ("step", "clip"):
        (layer, inner), scaler = zero_layer(), GradScaler("cpu", init_scale=8)
        (optimizer,), accelerator = in_accelerate([inner], scaler, gradient_accumulation_steps=2)
        clipper, norms = Clipper(layer, Norm(1)), []
        for inputs in (ONES, ONES, NANS, ONES):
            with accelerator.accumulate():
                accelerator.backward(layer(inputs).sum())
                norms.append(getattr(clipper, call)(optimizer).total_norm.nan_to_num(-1).item())
                if call == "clip":
                    optimizer.step()
                optimizer.zero_grad()
        assert (norms, weight(layer), clipper.skipped_steps, scaler.get_scale()) == ([0, 2, 0, -1], -0.5, 1, 4)
        assert accelerator.optimizer_step_was_skipped


@alone
def test_gradients_that_no_watched_pass_has_made_are_unscaled_once():
    choices = (in_accelerate, in_fabric), ("step", "clip"), ("a late clipper", "assigned"), (False, True), (1, 2)
    for case in itertools.product(*choices):
        framework, call, origin, fused, count = case
        layers, inners = zip(*[zero_layer(fused=fused) for _ in range(count)], strict=True)
        scaler = GradScaler("cpu", init_scale=8, growth_interval=1)
        optimizers, _ = framework(list(inners), scaler)
        for step in (1, 2, 3):
            for layer in layers:
                layer.zero_grad()
                if origin == "assigned":
                    layer.weight.grad = scaler.scale(ONES)
                else:
                    scaler.scale(layer(ONES).sum()).backward()
            getattr(Clipper(list(layers), Norm(9)), call)(optimizers)
            for optimizer in optimizers if call == "clip" else ():
                optimizer.step()
            assert [*map(weight, layers)] == [-step] * count, case


@alone
def test_step_was_skipped_ends_with_its_step_and_a_copy_steps_itself():
    layer, inner = zero_layer()
    (optimizer,), _ = in_accelerate([inner], None)
    for inputs in (NANS, ONES):
        optimizer.zero_grad()
        layer(inputs).sum().backward()
        if inputs is NANS:
            Clipper(layer, Norm(1)).clip(optimizer)
        optimizer.step()
        assert optimizer.step_was_skipped == (inputs is NANS)
    twin, its_optimizer = copy.deepcopy((layer, optimizer))
    twin.weight.grad = ONES.clone()
    its_optimizer.step()
    assert (weight(layer), weight(twin)) == (-1, -2)


@alone
def test_fabrics_callbacks_see_every_step():
    class Counter:
        steps = 0

        def on_after_optimizer_step(self, **_):
            self.steps += 1

    (layer, inner), counter = zero_layer(), Counter()
    (optimizer,), fabric = in_fabric([inner], GradScaler("cpu", init_scale=8), callbacks=[counter])
    for inputs in (NANS, ONES):
        optimizer.zero_grad()
        fabric.backward(layer(inputs).sum())
        Clipper(layer, Norm(1)).step(optimizer)
    assert (weight(layer), counter.steps) == (-0.5, 2)


@alone
def test_lightnings_optimizer_counts_its_steps_and_calls_its_hooks():
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Task(lightning.LightningModule):
        def __init__(self, call, fused):
            super().__init__()
            self.layer, self.inner = zero_layer(fused=fused)
            self.automatic_optimization, self.call, self.hooks = False, call, 0
            self.clipper = Clipper(self, Norm(1))

        def training_step(self, inputs):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(self.layer(inputs).float().sum())
            getattr(self.clipper, self.call)(optimizer)
            if self.call == "clip":
                optimizer.step()

        def on_before_optimizer_step(self, optimizer):
            self.hooks += 1

        def configure_optimizers(self):
            return self.inner

    for call, fused, scaled in [(c, f, s) for c in ("step", "clip") for f in (False, True) for s in (False, True)]:
        scaler, task = GradScaler("cpu", init_scale=8), Task(call, fused)
        plugins = MixedPrecision("16-mixed", "cpu", scaler) if scaled else None
        trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True, plugins=plugins)
        trainer.fit(task, torch.utils.data.DataLoader([ONES, NANS, ONES], batch_size=None))
        assert (weight(task.layer), trainer.global_step, task.hooks) == (-1, 3, 3)
        assert scaler.get_scale() == (4 if scaled else 8)


@alone
def test_another_scaler_and_xla_are_refused_before_any_change():
    from accelerate import DistributedType

    from distclip.integrations.accelerate import AcceleratorClipper, clip_grad_norm_

    layer, inner = zero_layer()
    (optimizer,), accelerator = in_accelerate([inner], GradScaler("cpu", init_scale=8))
    accelerator.backward(layer(ONES).sum())
    with pytest.raises(ValueError, match="another scaler"):
        Clipper(layer, Norm(1)).step(optimizer, GradScaler("cpu"))
    accelerator.state.distributed_type = DistributedType.XLA
    for call in (
        lambda: Clipper(layer, Norm(1)).step(optimizer),
        lambda: AcceleratorClipper(accelerator, layer, optimizer, Norm(1)),
        lambda: clip_grad_norm_(accelerator, layer, 1),
    ):
        with pytest.raises(ValueError, match="XLA"):
            call()
    assert layer.weight.grad.tolist() == [[8] * 4]


@alone
def test_accelerates_integration_skips_in_a_closure_measures_under_inf_and_sees_a_spent_iterator():
    from distclip.integrations.accelerate import AcceleratorClipper, clip_grad_norm_

    layer, inner = zero_layer()
    (optimizer,), accelerator = in_accelerate([inner], None)
    clipper = AcceleratorClipper(accelerator, layer, inner, Norm(1))
    for inputs in (NANS, ONES):
        optimizer.step(lambda: (optimizer.zero_grad(), layer(inputs).sum().backward(), clipper.clip()))
        assert optimizer.step_was_skipped == (inputs is NANS)
    assert weight(layer) == -0.5

    layer.weight.grad = torch.tensor([[1, torch.inf, 2, 3]])
    assert clip_grad_norm_(accelerator, layer, torch.inf).isinf()
    assert layer.weight.grad.tolist() == [[1, torch.inf, 2, 3]]
    with pytest.warns(UserWarning, match="spent iterator"):
        clip_grad_norm_(accelerator, iter([]), 1)
    with pytest.raises(ValueError, match="holds none"):
        AcceleratorClipper(accelerator, iter([]), optimizer, Norm(1)).clip()
