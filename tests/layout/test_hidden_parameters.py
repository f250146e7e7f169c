"""Parameters that a wrapper has moved, or that a module lists in its own way, are found or refused."""

import copy
import functools
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distclip
from calls import CALLS, LIMIT, assert_clips, holder
from distclip import AGC, Clipper, Norm, Split, Topology
from models import FSDP1, backpropagated, batch, fsdp1, fsdp2, loss, mesh, mlp
from oracle import agc, chunk, norm_of, whole
from ranks import on_ranks


def backward(*models):
    for model in models:
        model.zero_grad()
        loss(model, batch(0, 0)).backward()


def gradient_norm(params):
    return pytest.approx(norm_of(param.grad for param in params), rel=1e-4)


def assert_names(model, twin, **options):
    found = {name: norm.item() for name, norm in distclip.named_grad_norms(model, **options).items()}
    assert found == {name: gradient_norm([param]) for name, param in twin.named_parameters()}


def even_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 1))


def over_tp(grid):
    return parallelize_module(even_mlp(), grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


@on_ranks(4)
def test_ddp_over_tensor_parallelism_is_clipped_like_one_process():
    grid, twin = mesh(dp=2, tp=2), even_mlp()
    model = DistributedDataParallel(over_tp(grid), device_mesh=grid["dp"])
    params, place = list(model.parameters()), grid["tp"].get_local_rank()
    dims = [0, 0, 1, *[None] * 5]

    def parts(tensors):
        return [t if dim is None else chunk(t, 2, dim, place) for t, dim in zip(tensors, dims, strict=True)]

    def reset():
        for param, grad in zip(params, parts([param.grad for param in twin.parameters()]), strict=True):
            param.grad = grad.clone()

    def assert_gradients(expected):
        torch.testing.assert_close([p.grad.double() for p in params], parts(expected), rtol=1e-4, atol=1e-6)

    backward(twin)
    values, grads = [p.detach() for p in twin.parameters()], [p.grad for p in twin.parameters()]
    early = Clipper(model, Norm(LIMIT))
    for passes in range(3):
        reset()
        if passes:
            torch.optim.SGD(params).zero_grad()
            loss(model, batch(0, 0)).backward()
        attributes = [model.module[0].weight, *params[1:]]
        for given in (model, model.module, params, attributes, model.parameters(), model.module.parameters()):
            assert distclip.total_grad_norm(given).item() == gradient_norm(twin.parameters())
        assert_names(model, twin)
        assert early.clip().total_norm.item() == gradient_norm(twin.parameters())
        assert distclip.get_total_norm(model.parameters()).item() == pytest.approx(norm_of(values))
        for turn, (call, expected_of) in enumerate(CALLS.values(), passes):
            reset()
            call([model, model.module, params][turn % 3])
            assert_gradients(expected_of(values, grads))
        for exclude in (model.module[0], params[:2], model.module[0].parameters(), [model.module[0].weight, params[1]]):
            reset()
            distclip.clip_grad_agc_(model, LIMIT, exclude=exclude)
            assert_gradients([g.double() for g in grads[:2]] + CALLS["agc"][1](values[2:], grads[2:]))
        reset()
        private = Topology(splits=[Split(model.module[2], grid["dp"])])
        twice = [*twin.parameters(), *twin[2].parameters()]
        assert distclip.total_grad_norm(model, topology=private).item() == gradient_norm(twice)
    assert len(list(model.parameters())) == 4, "DDP no longer hides the parameters, so this test shows less"
    assert "sharded on dim 1" in early.describe()


class Listing(nn.Module):
    """Holds a model, and lists what `choose` picks from its parameters."""

    def __init__(self, net, choose):
        super().__init__()
        self.net, self.choose = net, choose

    def parameters(self, recurse=True):
        return self.choose(list(self.net.parameters()))


@pytest.mark.parametrize("name", CALLS)
def test_a_modules_own_list_of_parameters_is_followed(name):
    net, extra = backpropagated(), holder(torch.randn(3, 2))
    model, before = Listing(net, lambda params: iter([extra, *params[2:]])), net[0].weight.grad.clone()
    assert_clips(name, model, list(model.parameters()))
    assert torch.equal(net[0].weight.grad, before)


def test_names_and_entries_follow_a_modules_own_list():
    net, extra = backpropagated(), holder(torch.ones(4))
    model = Listing(net, lambda params: [extra, *params[1:3]])
    norms = {name: norm.item() for name, norm in distclip.named_grad_norms(model).items()}
    assert norms == {
        "net.0.bias": gradient_norm([net[0].bias]),
        "net.2.weight": gradient_norm([net[2].weight]),
        "#0": 2,
    }
    spared, expected = net[0].bias.grad.clone(), agc(net[2].weight, net[2].weight.grad, LIMIT, False)
    distclip.clip_grad_agc_(model, LIMIT, exclude=[net[0], extra])  # The list lacks a part of net[0].
    torch.testing.assert_close(
        [net[0].bias.grad, net[2].weight.grad, extra.grad], [spared, expected.float(), torch.ones(4)]
    )


def test_named_parameters_may_be_the_one_that_is_overridden_and_parameters_may_be_no_method():
    class Weights(nn.Linear):
        def named_parameters(self, *args, **kwargs):
            yield "weight", self.weight

    layer, other = Weights(2, 2), nn.Linear(2, 2)
    other.parameters = [other.weight, other.bias]
    (layer(torch.ones(2)) + other(torch.ones(2))).sum().backward()
    assert distclip.total_grad_norm(layer) == 2 and list(distclip.named_grad_norms(layer)) == ["weight"]
    assert distclip.total_grad_norm(other).item() == gradient_norm(other.parameters)
    with pytest.raises(TypeError, match=r"Listing.parameters\(\) holds an entry of type dict"):
        distclip.total_grad_norm(Listing(layer, lambda params: [{"params": params}]))


@on_ranks(2)
def test_a_modules_own_list_is_followed_into_wrappers():
    twin = mlp()
    for wrap in (fsdp2, functools.partial(fsdp1, use_orig_params=True, nested=False)):
        net = wrap(mlp())
        model = Listing(net, lambda params: params[1:5])
        backward(net, twin)
        for _ in range(2):
            assert distclip.total_grad_norm(model).item() == gradient_norm(list(twin.parameters())[1:5])
            assert list(distclip.named_grad_norms(model)) == [
                "net.0.bias",
                "net.2.weight",
                "net.2.bias",
                "net.3.weight",
            ]
            distclip.clip_grad_agc_(model, 1e6, exclude=[net[0], net[4]])
            evaluate(net)


def evaluate(model):
    with torch.no_grad():
        loss(model, batch(1, 0))


@pytest.mark.slow
@on_ranks(4)
def test_what_was_taken_while_fsdp2_was_unsharded_works_after_it_reshards():
    grid = mesh(dp=2, tp=2)
    builders = {
        "evaluation": lambda: fsdp2(even_mlp(), reshard_after_forward=False),
        "over TP": lambda: fsdp2(over_tp(grid), grid["dp"], reshard_after_forward=False),
        "smaller mesh": lambda: fsdp2(even_mlp(), reshard_after_forward=2),
    }
    for how, build in builders.items():
        model, twin = build(), even_mlp()
        sharded = list(model.parameters())
        evaluate(model)
        taken = list(model.parameters())
        assert not any(one is other for one, other in zip(taken, sharded, strict=True))
        tied = Topology(duplicates=taken[:2])
        clipper = Clipper(model.parameters(), AGC(LIMIT, exclude=model[2].parameters()))
        for _ in range(2):
            backward(model, twin)
            twins = list(twin.parameters())
            assert distclip.total_grad_norm(model, topology=tied).item() == gradient_norm(twins[2:])
            expected = [p.grad.double() if i in (2, 3) else agc(p, p.grad, LIMIT, False) for i, p in enumerate(twins)]
            assert clipper.clip().total_norm.item() == gradient_norm(twins)
            torch.testing.assert_close([whole(p.grad).double() for p in sharded], expected, rtol=1e-4, atol=1e-6)
        backward(model)
        if how == "smaller mesh":
            with pytest.raises(ValueError, match=r"call its reshard\(\)"):
                distclip.total_grad_norm(taken)
        else:
            assert_clips("unit agc", taken, sharded, twins, read=whole)

    model = fsdp2(even_mlp(), grid["dp"])
    evaluate(model)
    experts = Topology(splits=[Split(model[4].parameters(), grid["tp"])])
    backward(model)
    assert distclip.total_grad_norm(model, topology=experts).item() == gradient_norm(twins + twins[-2:])


@on_ranks(2)
def test_a_call_keeps_no_hold_on_a_model():
    torch.__future__.set_swap_module_params_on_conversion(True)
    teacher = fsdp2(mlp())
    evaluate(teacher)
    del teacher[4].bias  # Nor can a model that is not in the call break it.
    for wrap in (fsdp2, lambda model: model):
        model, twin = wrap(mlp()), mlp()
        clipper = Clipper(model, Norm(None))
        backward(model, twin)
        for dtype in (torch.float32, torch.float64):
            for module in (model, twin):
                module.to(dtype)
            assert clipper.clip().total_norm.item() == gradient_norm(twin.parameters())
            distclip.clip_grad_agc_(model.parameters(), 1e6, exclude=model[0])
        alive = [weakref.ref(each) for each in (model, model[0].weight, model[0].weight.grad)]
        del model, module, clipper
        gc.collect()
        assert [reference() for reference in alive] == [None] * 3


@on_ranks(2)
def test_a_module_that_is_partly_in_an_outer_fsdp1_wrapper_is_refused():
    calls = [CALLS[name][0] for name in ("l2", "value", "unit agc", "Norm")] + [distclip.named_grad_norms]
    for orig, narrow in itertools.product([False, True], [None, MixedPrecision(torch.bfloat16)]):
        twin = nn.Sequential(mlp()[:4], mlp()[4])
        options = dict(use_orig_params=orig, mixed_precision=narrow, device_id=torch.device("cpu"))
        model = FSDP1(copy.deepcopy(twin), auto_wrap_policy=ModuleWrapPolicy([nn.LayerNorm]), **options)
        for moment in (lambda _: None, backward, evaluate):
            moment(model)
            for given, call in itertools.product([model[0], model[1], model.module], calls):
                with pytest.raises(ValueError, match="pass the module that FullyShardedDataParallel returned"):
                    call(given)
            if not orig:
                with pytest.raises(ValueError, match="pass the module that FullyShardedDataParallel returned"):
                    distclip.clip_grads_with_norm_(model[0], 1, torch.tensor(2.0))
            if moment is backward and not narrow:
                backward(twin)
                assert distclip.total_grad_norm([model[0], model]).item() == gradient_norm(twin.parameters())
                assert distclip.total_grad_norm(model[0][3]).item() == gradient_norm(twin[0][3].parameters())

    beside, twin = mlp(), mlp()  # Wrapped parts beside replicated ones hide nothing.
    beside[0] = fsdp1(beside[0], nested=False)
    backward(beside, twin)
    assert_names(beside, twin)
