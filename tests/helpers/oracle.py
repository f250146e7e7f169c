"""Whole weights, the pieces of them that a rank holds, and what one process would do to them in float64.

Nothing here shares code with distclip: pieces are found by cutting a tensor of element numbers.
"""

import math
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import distclip
from distclip import AGC, Chain, Groups, Norm, SkipSpikes, Value
from own_rules import Damp, Reference, SkipLarge
from ranks import device, gathered

ORDERS = {"l2": 2.0, "l1": 1.0, "l3": 3.0, "l0.5": 0.5, "inf": math.inf}
OPERATIONS = [
    *ORDERS,
    "value",
    "agc",
    "unit-agc",
    "total",
    "named",
    "Norm",
    "Value",
    "AGC",
    "own rule",
    "Chain",
    "Groups",
]
TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-9}


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor):
    # An offloaded shard goes to its mesh's device first, because NCCL cannot send it from the CPU.
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor


def chunk(tensor, count, dim, position):
    size = -(-tensor.shape[dim] // count)
    start = min(position * size, tensor.shape[dim])
    return tensor.narrow(dim, start, min(size, tensor.shape[dim] - start))


def shard(tensor, placements, sizes, coordinate):
    for placement, size, position in zip(placements, sizes, coordinate, strict=True):
        if isinstance(placement, _StridedShard):
            stripes = [chunk(tensor, placement.split_factor, placement.dim, i) for i in range(placement.split_factor)]
            tensor = torch.cat([chunk(stripe, size, placement.dim, position) for stripe in stripes], placement.dim)
        elif isinstance(placement, Shard):
            tensor = chunk(tensor, size, placement.dim, position)
    return tensor


def distribute(tensor, on, placements, part=None):
    if part is None:
        coordinate = on.get_coordinate()
        part = tensor.new_zeros(0) if coordinate is None else shard(tensor, placements, on.shape, coordinate)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(part.contiguous().clone().to(device()), on, placements, shape=tensor.shape, stride=stride)


def unit_norms(tensor, unitwise):
    dims = tuple(range(1, tensor.ndim)) if unitwise and tensor.ndim > 1 else None
    return torch.linalg.vector_norm(tensor.double(), dim=dims, keepdim=True)


def norm_of(tensors, order=2.0):
    return float(torch.linalg.vector_norm(torch.cat([tensor.double().flatten() for tensor in tensors]), order))


def agc(value, grad, clip, unitwise, pmin=1e-3):
    return grad.double() / (unit_norms(grad, unitwise) / (unit_norms(value, unitwise).clamp(min=pmin) * clip)).clamp(
        min=1
    )


@dataclass
class Weight:
    value: torch.Tensor
    grad: torch.Tensor
    held: list = field(default_factory=list)  # (parameter, the numbers of its local elements)


class Model:
    """All ranks draw the same weights; each holds its own pieces of them."""

    def __init__(self, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.weights, self.params, self.splits, self.duplicates, self.pipeline = [], [], [], [], None

    def weight(self, *shape, dtype=torch.float32, scale=1.0):
        value, grad = (torch.randn(shape, generator=self.generator) for _ in range(2))
        scale *= 0.5 + torch.rand((), generator=self.generator)
        self.weights.append(Weight(value.to(dtype), (grad * scale).to(dtype)))
        return self.weights[-1]

    def hold(self, weight, on=None, placements=(), *, cut=lambda tensor: tensor, grad_placements=None):
        """Hold `cut(weight)` on this rank, as a DTensor if a mesh is given."""
        numbers = cut(torch.arange(weight.value.numel()).view(weight.value.shape))
        value, grad = cut(weight.value), cut(weight.grad)
        if on is None:
            param = nn.Parameter(value.to(device(), copy=True))
            param.grad = grad.to(device(), copy=True)
        else:
            param = nn.Parameter(distribute(value, on, placements))
            # Outside the mesh, detaching moves a DTensor to the CPU. Parameter() detaches, so the gradient must.
            param.grad = self._gradient(grad, on, grad_placements or placements).detach()
            numbers = local(distribute(numbers, on, placements)).cpu()
        weight.held.append((param, numbers))
        self.params.append(param)
        return param

    @staticmethod
    def _gradient(grad, on, placements):
        if not any(isinstance(placement, Partial) for placement in placements):
            return distribute(grad, on, placements)
        part = shard(grad, placements, on.shape, on.get_coordinate())
        for placement, size, position in zip(placements, on.shape, on.get_coordinate(), strict=True):
            if isinstance(placement, Partial):  # Addends that cancel, so that no rank's own says much about the sum.
                part = part * {0: 2, 1: -1}.get(position, 0) * (size if placement.reduce_op == "avg" else 1)
        return distribute(grad, on, placements, part)

    def named(self):
        """Its parameters in a module, under names that no other rank uses."""
        return torch.nn.ParameterDict({f"rank{dist.get_rank()}_{i}": param for i, param in enumerate(self.params)})

    def topology(self):
        if self.pipeline is None and not self.splits and any(isinstance(param, DTensor) for param in self.params):
            return None
        return distclip.Topology(self.pipeline, self.splits, self.duplicates)

    def norm(self, order=2.0):
        return norm_of([weight.grad for weight in self.weights], order)

    def snapshot(self):
        return [None if param.grad is None else local(param.grad).clone() for param in self.params]

    def assert_unchanged(self, snapshot):
        torch.testing.assert_close(self.snapshot(), snapshot, rtol=0, atol=0, equal_nan=True)

    def assert_gradients(self, expected_of, slack=0):
        for weight in self.weights:
            for param, numbers in weight.held:
                if param.grad is not None and numbers.numel():
                    found, expected = local(param.grad).cpu().double(), expected_of(weight).flatten()[numbers]
                    tiny = 2**-24 if param.dtype == torch.float16 else 0  # the spacing of its subnormals
                    torch.testing.assert_close(
                        found, expected, rtol=TOLERANCE.get(param.dtype, 3e-5) + slack, atol=tiny * (1 + bool(slack))
                    )

    def assert_norm(self, found, order=2.0):
        assert type(found) is torch.Tensor and found.shape == ()
        wide = any(param.dtype == torch.float64 for param in self.params)
        assert found.dtype == (torch.float64 if wide else torch.float32)
        assert math.isclose(found.item(), self.norm(order), rel_tol=1e-5), f"{found.item()}, not {self.norm(order)}"
        assert len(set(gathered(found.float().item()))) == 1

    def check(self, operation):
        """Run one operation at a limit that bites, and compare everything that it returns and changes."""
        options, grads = {"topology": self.topology()}, [weight.grad.double() for weight in self.weights]
        if operation in (*ORDERS, "Norm"):
            order = ORDERS.get(operation, 2.0)
            norm = self.norm(order)
            limit = norm / 3 or 1.0
            if operation == "Norm":
                self.assert_norm(self._clip(distclip.Norm(limit)).total_norm)
            else:
                self.assert_norm(distclip.clip_grad_norm_(self.params, limit, order, **options), order)
            self.assert_gradients(lambda weight: weight.grad.double() * min(1, limit / (norm + 1e-6)))
        elif operation == "total":
            self.assert_norm(distclip.total_grad_norm(self.params, **options))
            self.assert_gradients(lambda weight: weight.grad.double())
        elif operation in ("own rule", "Chain", "Groups"):
            self._check_combination(operation)
        elif operation == "named":
            self._check_named(options)
        elif operation in ("value", "Value"):
            bound = 0.6 * self.norm(math.inf) or 1.0
            if operation == "value":
                distclip.clip_grad_value_(self.params, bound, **options)
            else:
                self._check_report(self._clip(distclip.Value(bound)))
            self.assert_gradients(lambda weight: weight.grad.double().clamp(-bound, bound))
        else:
            unitwise = operation != "agc"
            norms = [
                (unit_norms(g, unitwise), unit_norms(w.value, unitwise))
                for w, g in zip(self.weights, grads, strict=True)
            ]
            ratios = torch.cat([(grad / value.clamp(min=1e-3)).flatten() for grad, value in norms])
            clip = 0.9 * float(ratios[ratios > 0].median()) if ratios.any() else 1.0
            if operation == "AGC":
                self._check_report(self._clip(distclip.AGC(clip, unitwise=True)))
            else:
                distclip.clip_grad_agc_(self.params, clip, unitwise=unitwise, **options)
            self.assert_gradients(lambda weight: agc(weight.value, weight.grad, clip, unitwise))
        dist.barrier()

    def _clip(self, rule, named=False):
        given = self.params
        if named:  # Stages and experts must not share a name.
            names = {id(p): f"w{i}_{j}" for i, each in enumerate(self.weights) for j, (p, _) in enumerate(each.held)}
            given = nn.ParameterDict([(names[id(param)], param) for param in self.params])
        with warnings.catch_warnings():
            if all(param.grad is None for param in self.params):
                warnings.filterwarnings("ignore", "None of this Clipper's parameters")
            return distclip.Clipper(given, rule, topology=self.topology()).clip()

    def _check_report(self, report):
        self.assert_norm(report.total_norm)
        assert report.finite and bool(report.clipped) == (self.norm() > 0)

    def _check_combination(self, operation):
        total, largest = self.norm() or 1.0, self.norm(math.inf) or 1.0
        members = {name: range(start, len(self.weights), 3) for start, name in enumerate(["first", "second"])}
        first, second = ([p for i in members[name] for p, _ in self.weights[i].held] for name in members)
        inside = {"second": (second, Chain(Damp(), Norm(total / 30))), "first": (first, Norm(total / 5))}
        rule = {
            "own rule": Damp(),
            "Chain": Chain(
                SkipSpikes(), Damp(), Norm(total / 9), Value(largest / 20), AGC(0.05, unitwise=True), Damp()
            ),
            "Groups": Chain(Groups(inside, rest=AGC(0.3)), Norm(total / 10)),
        }[operation]
        sizes = sorted(norm_of([weight.grad]) for weight in self.weights)
        if operation == "own rule" and sizes[-1]:  # Only the largest tensor's ranks see the reason.
            report = self._clip(Chain(SkipLarge(0.999 * sizes[-1]), Norm(total / 2)))
            assert report.skipped and report.finite and not report.clipped
        report = self._clip(rule, named=True)
        self._check_report(report) if operation == "Groups" else self.assert_norm(report.total_norm)
        for name, own in members.items() if operation == "Groups" else ():
            wanted = norm_of([torch.zeros(1), *(self.weights[index].grad for index in own)])
            assert math.isclose(report.groups[name].total_norm.item(), wanted, rel_tol=1e-5)
        values, grads = (
            {i: getattr(w, side).double().numpy() for i, w in enumerate(self.weights)} for side in ("value", "grad")
        )
        expected, places = Reference(rule, members)(values, grads), {id(w): i for i, w in enumerate(self.weights)}
        # After a write, later rules measure what 16 bits have rounded.
        rounds = operation == "Chain" and any(weight.grad.element_size() == 2 for weight in self.weights)
        self.assert_gradients(lambda weight: torch.as_tensor(expected[places[id(weight)]]), slack=2**-5 * rounds)

    def _check_named(self, options):
        module = nn.ParameterList(self.params)
        names = {id(param): name for name, param in module.named_parameters()}
        for order in (2.0, math.inf):
            norms = distclip.named_grad_norms(module, order, **options)
            assert list(norms) == list(names.values())
            for weight in self.weights:
                for param, _ in weight.held:
                    assert math.isclose(norms[names[id(param)]].item(), norm_of([weight.grad], order), rel_tol=1e-5)
