"""`Clipper.backward_and_step` in one process."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import distclip
from bucket_oracle import LIMIT, SMALL_BUCKETS, Net, assert_budgeted, note_buckets, tokens, weights
from distclip import AGC, Clipper, Norm, Value
from distclip._engine.calls import OBSERVERS, Observer
from oracle import norm_of

EACH = {"bucket_cap_mb": 0}


class Parts(nn.Module):
    """Each part's gradient has the norm that the call gives it, and the last part's comes first."""

    def __init__(self, count=4, size=4):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(size) for _ in range(count))
        self.optimizer = torch.optim.SGD(self.parameters(), 1)

    def forward(self, *norms):
        return sum(part.sum() * norm / math.sqrt(len(part)) for part, norm in zip(self.parts, norms, strict=False))

    def received(self):
        norms = [norm_of([part.detach()]) for part in self.parts]
        for part in self.parts:
            part.detach().zero_()
        return norms


def has_hooks(model):
    return any(param._post_accumulate_grad_hooks for param in model.parameters())


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("passes", [1, 2])
def test_each_bucket_gets_the_budgets_factor(reentrant, passes):
    model = Net(reentrant)
    assert len(assert_budgeted(model, Net(), passes=passes)) >= 4 and not has_hooks(model)


def test_the_shares_become_a_moving_average():
    assert_budgeted(Net(), Net(), steps=14)


@pytest.mark.parametrize("reentrant", [None, False])
def test_a_block_may_run_twice(reentrant):
    assert_budgeted(Net(reentrant, (0, 1, 0, 2)), Net(route=(0, 1, 0, 2)))


@pytest.mark.long
def test_compiled_blocks(fresh_compiler):
    model = Net()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    assert len(assert_budgeted(model, Net())) >= 4
    model = Net()
    assert_budgeted(model, Net(), call=torch.compile(model, backend="aot_eager"))


def test_usual_shares_get_torchs_factor_and_no_spike_passes_the_limit():
    model, usual = Parts(), [0.1, 0.3, 0.2, 0.4]
    clipper = Clipper(model, Norm(1))
    for norms in ([0] * 4, usual, [math.nan] * 4):
        clipper.backward_and_step(model(*norms), model.optimizer, **EACH)
    model.received()
    clipper.backward_and_step(model(*[100 * norm for norm in usual]), model.optimizer, **EACH)
    assert model.received() == pytest.approx([norm / math.hypot(*usual) for norm in usual], rel=1e-5)
    for place in range(4):
        clipper.backward_and_step(model(*usual[:place], 1e6, *usual[place + 1 :]), model.optimizer, **EACH)
        assert 0.3 < math.hypot(*model.received()) <= 1 + 1e-6


def test_a_part_that_has_had_no_gradient_still_steps():
    model = Parts(2)
    clipper = Clipper(model, Norm(1))
    clipper.backward_and_step(model(0.1, 0), model.optimizer, **EACH)
    model.received()
    clipper.backward_and_step(model(0.1, 0.01), model.optimizer, **EACH)
    assert model.received() == pytest.approx([0.1, 0.01])


RULES = {
    "value": lambda: Value(0.02),
    "agc": lambda: AGC(0.03, exclude=["head.*"]),
    "unitwise": lambda: AGC(0.03, unitwise=True, exclude=["blocks.0.*"]),
    "no limit": lambda: Norm(None),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_local_rules_and_several_optimizers_do_as_in_a_whole_step(rule, dtype):
    ends = []
    for in_backward in (True, False):
        model = Net().to(dtype)
        params = list(model.parameters())
        optimizers = [torch.optim.AdamW(params[::2], 0.01), torch.optim.SGD(params[1::2], 0.1, momentum=0.9)]
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
        clipper = Clipper(model, RULES[rule](), history=5)
        for step in range(3):
            if in_backward:
                report = clipper.backward_and_step(model(tokens(step)), optimizers, bucket_cap_mb=SMALL_BUCKETS)
            else:
                model(tokens(step)).backward()
                report = clipper.step(optimizers)
                model.zero_grad()
            for scheduler in schedulers:
                scheduler.step()
        states = [each.state_dict()["state"] for each in optimizers]
        numbers = [report.total_norm, report.clipped, clipper.metrics(), clipper.history.norms()]
        ends.append(([weights(model), states, numbers], clipper.history.explain()))
    torch.testing.assert_close(ends[0][0], ends[1][0])
    assert ends[0][1] == ends[1][1]


@pytest.mark.parametrize("size", [4, 2**17])
def test_few_gradients_are_alive_at_once(size):
    model, made, alive = Parts(8, size), [], []

    def count(param):
        made.append(weakref.ref(param.grad.untyped_storage()))
        alive.append(sum(each() is not None for each in made))

    for part in model.parts:
        part.register_post_accumulate_grad_hook(count)
    Clipper(model, Norm(1)).backward_and_step(model(*[1] * 8), model.optimizer, **EACH)
    assert len(alive) == 8 and max(alive) <= 2


@pytest.mark.parametrize("size", [4, 2**17])
def test_a_gradient_that_shares_its_memory_with_the_pass_is_not_written(size):
    """The gradients of all four are views of one tensor."""
    model = Parts(4, size)
    total = model.parts[0][None] * 1
    for part in list(model.parts)[1:]:
        total = total + part[None]
    loss = (total * torch.ones(1, size)).sum()
    report = Clipper(model, Norm(1)).backward_and_step(loss, model.optimizer, **EACH)
    assert report.total_norm == pytest.approx(2 * math.sqrt(size)) and model.received() == pytest.approx([0.5] * 4)


def test_sparse_gradients():
    model = nn.ModuleList(nn.Embedding(5, 1, sparse=True, _weight=torch.zeros(5, 1)) for _ in range(4))
    loss = sum(each(torch.tensor([2, 2])) for each in model).sum()
    report = Clipper(model, Norm(1)).backward_and_step(loss, torch.optim.SGD(model.parameters(), 1), **EACH)
    assert report.total_norm == 4 and [each.weight[2].item() for each in model] == [-0.5] * 4


def test_gradients_that_the_pass_does_not_reach_are_stepped_once():
    model = Parts()
    model(1, 1, 1, 1).backward()
    report = Clipper(model, Norm(9)).backward_and_step(model(1, 2), model.optimizer, **EACH)
    assert model.received() == [2, 3, 1, 1] and report.total_norm == pytest.approx(math.sqrt(15))


@pytest.mark.parametrize(("place", "expected"), [(3, [0, 0, 0, 0]), (1, [0, 0, 1, 1])])
def test_from_the_first_nan_on_nothing_is_stepped(place, expected):
    model = Parts()
    clipper = Clipper(model, Norm(9), history=2)
    norms = [math.nan if index == place else 1 for index in range(4)]
    report = clipper.backward_and_step(model(*norms), model.optimizer, **EACH)
    assert model.received() == expected and not report.finite and not report.clipped
    assert bool(report.skipped) == clipper.skipped_steps == clipper.metrics()["skipped"] == (place == 3)
    assert f"parts.{place}" in clipper.history.explain()
    stepped = "No parameter has been stepped" if place == 3 else "Some parameters have been stepped"
    with pytest.raises(RuntimeError, match=f"non-finite.*{stepped}.*parts.{place}"):
        Clipper(model, Norm(9), on_nonfinite="raise").backward_and_step(model(*norms), model.optimizer, **EACH)


def test_a_layer_whose_gradient_is_never_finite_gets_a_warning():
    model = Parts()
    clipper = Clipper(model, Norm(9))
    with pytest.warns(RuntimeWarning, match="20 steps in a row were skipped, in whole or in part.*parts.1") as caught:
        for norm in [math.nan] * 19 + [1] + [math.nan] * 22:
            clipper.backward_and_step(model(1, norm, 1, 1), model.optimizer, **EACH)
    assert len(caught) == 1 and model.received() == [1, 1, 42, 42] and clipper.skipped_steps == 0


def test_what_only_the_optimizer_holds_is_stepped_last_and_unclipped():
    model = Parts()
    clipper = Clipper(list(model.parts)[:2], Norm(math.sqrt(2)))
    report = clipper.backward_and_step(model(3, 3, 5, 7), model.optimizer, **EACH)
    assert model.received() == pytest.approx([1, 1, 5, 7]) and report.total_norm == pytest.approx(math.sqrt(18))
    report = clipper.backward_and_step(model(3, 3, 5, math.inf), model.optimizer, **EACH)
    assert model.received()[2:] == [0, 0] and not report.finite
    assert all(part.grad is None for part in model.parts)


def test_what_no_optimizer_holds_counts_and_is_freed_with_one_warning():
    model = Parts()
    clipper, optimizer = Clipper(model, Norm(2)), torch.optim.SGD(list(model.parts)[:3], 1)
    with pytest.warns(UserWarning, match="No optimizer of this call holds parts.3") as caught:
        for _ in range(2):
            report = clipper.backward_and_step(model(3, 3, 3, 3), optimizer, **EACH)
            assert model.received() == pytest.approx([1, 1, 1, 0]) and report.total_norm == 6
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_whole_steps_and_steps_in_buckets_mix():
    model = Parts(2)
    clipper, optimizer = Clipper(model, Norm(9)), model.optimizer
    for _ in range(2):
        clipper.backward_and_step(model(1, 2), optimizer, **EACH)
        assert model.received() == [1, 2]
        model(3, 4).backward()
        assert model.received() == [0, 0]
        clipper.step(optimizer)
        assert model.received() == [3, 4]
        clipper.backward_and_step(model.parts[1].sum(), optimizer, **EACH)  # The old gradients were not zeroed.
        assert model.received() == [3, 6]
        model(math.nan, 1).backward()
        assert clipper.clip(optimizer).skipped
        optimizer.zero_grad(set_to_none=False)
    assert clipper.metrics()["steps"] == 8


def test_the_history_the_record_and_the_ranks_own_norm(tmp_path):
    model = Parts(2)
    clipper = Clipper(model, Norm(1), record=tmp_path, by_rank=True)
    for scale in (1, 2):
        clipper.backward_and_step(model(3 * scale, 4 * scale), model.optimizer, **EACH)
    assert clipper.history.norms() == {"parts.0": 6, "parts.1": 8} and clipper.history.by_rank() == [10]
    assert clipper.metrics() == {"steps": 2, "mean_norm": 7.5, "largest_norm": 10, "clipped_fraction": 1, "skipped": 0}
    assert clipper.state_dict().keys() == Clipper(model, Norm(1)).state_dict().keys()
    del clipper
    gc.collect()
    assert distclip.read_records(tmp_path)[0].norms(0) == {"parts.0": 3, "parts.1": 4}


def test_a_clipper_that_has_stepped_in_buckets_can_be_copied_and_keeps_no_model_alive():
    model = Net()
    clipper = Clipper(model, Norm(LIMIT))
    clipper.backward_and_step(model(tokens(0)), torch.optim.SGD(model.parameters()), **EACH)
    for other in (pickle.loads(pickle.dumps(clipper)), copy.deepcopy(clipper)):
        assert other.metrics()["steps"] == 1
    reference = weakref.ref(model)
    del model, clipper
    gc.collect()
    assert reference() is None


def test_buckets_still_fill_after_a_conversion_has_swapped_the_parameters():
    model = Parts()
    clipper, buckets = Clipper(model, Norm(1)), note_buckets(model.optimizer, model.parts)
    clipper.backward_and_step(model(1, 1, 1, 1), model.optimizer, **EACH)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    clipper.backward_and_step(model(1, 1, 1, 1), model.optimizer, **EACH)
    assert buckets == [[3], [2], [1], [0]] * 2


def test_observers_hear_of_the_call_and_of_each_bucket():
    heard = []

    class Listener(Observer):
        def clipping(self, call):
            heard.append((call.function, call.is_in_backward, call.limit, call.limits, call.caller is clipper))

        def bucket_filled(self, params):
            heard.append([norm_of([param.grad]) for param in params])

        def clipped(self, call):
            heard.append((float(call.norm), call.report.total_norm is call.norm, model.received()[0]))

    model, listener = Parts(3), Listener()
    clipper = Clipper(model, Norm(1))
    OBSERVERS.add(listener)
    clipper.backward_and_step(model(5, math.inf, 7), model.optimizer, **EACH)
    OBSERVERS.discard(listener)
    start = ("distclip.Clipper.backward_and_step", True, 1, "norm", True)
    assert heard == [start, [7], [math.inf], [5], (math.inf, True, 0)]


def test_with_a_fused_optimizer_the_host_reads_nothing(monkeypatch):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator is not torch.ops.aten._local_scalar_dense.default
            return operator(*args, **(kwargs or {}))

    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")  # CPU tensors then count as an accelerator's.
    model = Parts()
    clipper, optimizer = Clipper(model, Norm(1), history=3), torch.optim.Adam(model.parameters(), 1, fused=True)
    clipper.backward_and_step(model(1, 1, 1, 1), optimizer, **EACH)
    with NoReads():
        clipper.backward_and_step(model(1, math.nan, 1, 1), optimizer, **EACH)
    assert model.received() == pytest.approx([2, 2, 4, 4], rel=1e-3)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_torchaos_adam_in_8_bits(fresh_compiler):
    optim = pytest.importorskip("torchao.optim")
    ends = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
        optimizer, clipper = optim.AdamW8bit(model.parameters()), Clipper(model, Value(0.1))
        for inputs in torch.randn(3, 2, 64):
            loss = model(inputs).square().sum()
            if in_backward:
                clipper.backward_and_step(loss, optimizer, **EACH)
            else:
                loss.backward()
                clipper.step(optimizer)
                optimizer.zero_grad()
        assert optimizer.state[model[0].weight]["exp_avg"].codes.dtype == torch.uint8
        ends.append(weights(model))
    torch.testing.assert_close(*ends)


# Errors


@pytest.mark.parametrize(("place", "told"), [(3, "No parameter has been"), (1, "Some parameters have been stepped")])
def test_an_error_keeps_its_type_and_says_what_was_stepped(place, told):
    def fail(grad):
        raise torch.OutOfMemoryError("Out of memory.")

    model = Parts()
    clipper, hook = Clipper(model, Norm(9)), model.parts[place].register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError, match=f"(?s)Out of memory.*{told}"):
        clipper.backward_and_step(model(1, 1, 1, 1), model.optimizer, **EACH)
    assert not has_hooks(model) and model.received() == ([0] * 4 if place == 3 else [0, 0, 1, 1])
    hook.remove()
    clipper.backward_and_step(model(1, 2, 3, 4), model.optimizer, **EACH)
    assert model.received() == [1, 2, 3, 4]


def test_an_error_that_words_its_own_message_keeps_its_arguments_and_gets_a_note():
    model = Parts()
    model.parts[1].register_hook(lambda grad: {}["key"])
    with pytest.raises(KeyError) as caught:
        Clipper(model, Norm(9)).backward_and_step(model(1, 1, 1, 1), model.optimizer, **EACH)
    assert caught.value.args == ("key",) and "Some parameters have been stepped" in caught.value.__notes__[-1]


def test_a_weight_in_two_reentrant_segments_is_right_within_one_bucket_and_else_an_error():
    model, twin = Net(True, (0, 1, 0)), Net(route=(0, 1, 0))
    clipper, optimizer = Clipper(model, Norm(1)), torch.optim.SGD(model.parameters())
    twin(tokens(0)).backward()
    expected = norm_of([param.grad for param in twin.parameters() if param.grad is not None])
    assert clipper.backward_and_step(model(tokens(0)), optimizer).total_norm == pytest.approx(expected)
    with pytest.raises(RuntimeError, match=r"(?s)blocks\.0.*use_reentrant=False.*Some parameters have been stepped"):
        clipper.backward_and_step(model(tokens(0)), optimizer, **EACH)


def test_a_weight_that_the_pass_needs_after_its_step_is_an_error():
    first, second = Parts(2).parts
    loss = (first * second.detach()).sum() + second.sum()
    with pytest.raises(RuntimeError, match="also used detached"):
        optimizer = torch.optim.SGD([first, second], fused=True)
        Clipper([first, second], Norm(1)).backward_and_step(loss, optimizer, **EACH)


def assert_refused(model, match, optimizer=None, clipper=None, loss=None, **options):
    clipper = clipper or Clipper(model, Norm(1))
    with pytest.raises((ValueError, TypeError), match=match):
        clipper.backward_and_step(model(1, 1) if loss is None else loss, optimizer or model.optimizer, **options)
    assert not any(model.received()) and all(part.grad is None for part in model.parts) and not has_hooks(model)


@pytest.mark.parametrize("rule", ["ZClip()", "AdaGC()", "Chain(Norm(1), Value(1))", "Norm(1, 'inf')"])
def test_other_rules_are_refused(rule):
    model = Parts()
    assert_refused(model, "backward_and_step.*clipper.step", clipper=Clipper(model, rule))


def test_other_refusals():
    model = Parts()
    assert_refused(model, "drop_outliers", clipper=Clipper(model, 1, drop_outliers=True))
    assert_refused(model, "LBFGS needs all gradients", torch.optim.LBFGS(model.parameters()))
    assert_refused(model, "max_grad_norm", torch.optim.SGD([{"params": model.parameters(), "max_grad_norm": 1}]))
    assert_refused(model, "hold none of this Clipper's", Parts().optimizer)
    assert_refused(model, "its mean or its sum", loss=model.parts[0] * 2)
    assert_refused(model, "does not require a gradient", loss=model(1).detach())
    assert_refused(model, "bucket_cap_mb is -1", bucket_cap_mb=-1)
    clipper, scaler = Clipper(model, 1), torch.amp.GradScaler("cpu")
    assert_refused(model, "loss scaler", clipper=clipper, loss=scaler.scale(model(1, 1)))


def test_optimizers_with_one_clock_for_all_tensors_are_refused():
    schedulefree, prodigyopt = pytest.importorskip("schedulefree"), pytest.importorskip("prodigyopt")
    model = Parts()
    kinds = [schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree, prodigyopt.Prodigy]
    optimizers = [kind(model.parameters()) for kind in kinds]
    for optimizer in [*optimizers, schedulefree.ScheduleFreeWrapper(model.optimizer)]:
        assert_refused(model, f"{type(optimizer).__name__} .* once for each bucket", optimizer)


def test_an_unknown_optimizer_that_counts_in_its_groups_is_found_out():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["clock"] = self.param_groups[0].get("clock", 0) + 1

    model = Parts()
    assert_refused(model, "counts its steps", torch.optim.SGD([{"params": model.parameters(), "step": 0}]))
    assert_refused(model, "has changed 'clock'", Counting(model.parameters()), **EACH)


def test_an_optimizer_that_counts_beside_its_parameters_states_is_found_out():
    class Counting(torch.optim.SGD):
        def step(self):
            self.state["k"] = self.state.get("k", torch.zeros(1)) + 1  # as in MADGRAD

    model = Parts()
    optimizer = Counting(model.parameters())
    for _ in range(2):
        assert_refused(model, "Counting counts its steps", optimizer, **EACH)
        assert optimizer.state["k"] == 1


@pytest.mark.parametrize("fills_in_zeros", [False, True])
def test_an_optimizer_that_steps_parameters_without_a_gradient_is_found_out(fills_in_zeros):
    class Decaying(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                if not fills_in_zeros:
                    param.mul_(0.5)
                elif param.grad is None:
                    param.grad = torch.zeros_like(param)

    model = Parts()
    assert_refused(model, "Decaying also steps parameters that have no gradient", Decaying(model.parameters()), **EACH)


def test_parameters_that_are_views_of_one_buffer_are_stepped():
    buffer = torch.zeros(4)
    params = [nn.Parameter(each) for each in buffer.split(1)]
    Clipper(params, Norm(9)).backward_and_step(sum(params), torch.optim.SGD(params, 1), **EACH)
    assert buffer.tolist() == [-1] * 4


@pytest.mark.parametrize("name", ["Lomo", "AdaLomo", "LayerWiseDummyOptimizer"])
def test_optimizers_that_step_in_the_pass_by_themselves_are_refused(name):
    model = Parts()
    optimizer = type(name, (torch.optim.SGD,), {})(model.parameters())
    assert_refused(model, "steps during the backward pass.*backward_and_step", optimizer)
    with pytest.raises(ValueError, match="backward_and_step"):
        Clipper(model, Norm(1.0)).step(optimizer)


@pytest.mark.parametrize("cap", [0, 1])
def test_hooks_that_step_are_refused_with_a_pointer_to_this_method(cap):
    model = Parts(2)
    for part in model.parts:
        part.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    with pytest.raises(ValueError, match=r"steps during the backward pass.*clipper.backward_and_step"):
        Clipper(model, Norm(1)).backward_and_step(model(1, 1), model.optimizer, bucket_cap_mb=cap)
