"""`distclip selftest` reaches every variant of every kernel, fails when one is wrong, and says what to set."""

import inspect
import itertools
import os
import re

import pytest
import torch
from torch import nn

import distclip
from back_ends import NARROW, hasten_interpreter, interpreted
from distclip import AGC, Chain, Clipper, Groups, Norm, Value
from distclip._cli import selftest
from distclip._kernels import choice, exact, variants
from distclip._kernels.cpu import CpuBackEnd
from distclip._kernels.triton import launcher
from distclip._kernels.triton.back_end import TritonBackEnd
from distclip._kernels.triton.launcher import Launcher
from distclip._kernels.triton.tiling import SegmentField
from distclip._selftest.times import gpt2_gradients

CPU = torch.device("cpu")
DO_NOT = "Do not set DISTCLIP_KERNELS=triton"


@pytest.fixture(autouse=True)
def _quick_interpreter():
    hasten_interpreter()


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr("distclip._selftest.times._ROUNDS", 1)
    monkeypatch.setattr("distclip._selftest.machine._CPU_BYTES", 2**20)
    monkeypatch.setattr("distclip._selftest.machine._INTERPRETER_BYTES", 2**17)


def without_triton(monkeypatch):
    def missing():
        raise ImportError("No module named 'triton'")

    monkeypatch.setattr(launcher, "kernels", missing)


def without_gpu(monkeypatch):
    without_triton(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def outcome(capsys):
    status = selftest.main()
    return status, capsys.readouterr().out.splitlines()


def columns_and_rows(lines):
    header = next(index for index, line in enumerate(lines) if line.endswith(" floor"))
    return lines[header].split(), [[float(cell) for cell in line[34:].split()] for line in lines[header + 1 : -2]]


def test_without_a_gpu_it_checks_and_times_the_cpu_kernels_and_leaves_no_trace(briefly, monkeypatch, capsys):
    without_gpu(monkeypatch)
    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")
    scaled, scale = [], CpuBackEnd.scale_
    monkeypatch.setattr(
        CpuBackEnd, "scale_", lambda self, factor: (scaled.append(len(self.tensors)), scale(self, factor))
    )
    state = torch.get_rng_state()
    status, lines = outcome(capsys)
    assert status == 0 and torch.__version__ in lines[0] and "No CUDA GPU" in lines[1] and lines[-1].startswith(DO_NOT)
    columns, rows = columns_and_rows(lines)
    assert columns == ["torch", "foreach", "cpu", "floor"] and [len(row) for row in rows] == [4] * 5
    assert scaled.count(148) == 4  # Two rows of the Clipper, in two rounds, in one column.
    assert os.environ["DISTCLIP_KERNELS"] == "foreach" and torch.equal(state, torch.get_rng_state())


@pytest.mark.long
@interpreted
def test_the_interpreter_passes_and_says_that_it_is_no_gpu(briefly, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "DTYPES", (torch.bfloat16,))  # The interpreter is slow.
    status, lines = outcome(capsys)
    assert status == 0 and "interpreter" in lines[1] and lines[-1].startswith(DO_NOT)
    assert "triton kernels, bfloat16: all 19 checks pass" in lines
    assert columns_and_rows(lines)[0] == ["torch", "foreach", "triton", "floor"]


@pytest.mark.gpu
def test_a_gpu_passes(capsys):
    status, lines = outcome(capsys)
    assert status == 0 and torch.cuda.get_device_name() in lines[1] and "it is right here" in lines[-1], lines


@interpreted
@pytest.mark.parametrize(("milliseconds", "advice"), [(1, "Set DISTCLIP_KERNELS=triton on all ranks"), (4, DO_NOT)])
def test_on_a_card_the_advice_follows_the_times(milliseconds, advice, monkeypatch, capsys):
    monkeypatch.setattr(launcher.kernels(), "INTERPRETED", False)
    answers = {"is_available": True, "current_device": 3, "mem_get_info": (2**30, 2**36), "get_device_name": "A card"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    checked, timed = [], []
    monkeypatch.setattr(selftest, "_first_failure", lambda kind, device: checked.append((kind.name, str(device))))
    monkeypatch.setattr(
        selftest, "_time", lambda machine: timed.append(machine.memory) or [{"foreach": 2, "triton": milliseconds}]
    )
    status, lines = outcome(capsys)
    assert status == 0 and lines[1] == "A card, 1.0 GiB free" and lines[-1].startswith(advice)
    assert checked == [("triton", "cuda:3"), ("foreach", "cuda:3")] and timed[0] <= 2**30 / 10
    without_triton(monkeypatch)
    assert outcome(capsys)[1][-1] == f"{DO_NOT}: it did not load." and checked[2:] == [("foreach", "cuda:3")]


@pytest.mark.parametrize("memory", [2**18, 10**8, 498_000_000, 2**40])
def test_the_timed_gradients_fit_their_memory_and_are_gpt2s_where_they_can(memory):
    buffer, params = gpt2_gradients(memory, torch.device("meta"))
    assert min(memory, 497_000_000) / 3 < buffer.nbytes <= memory
    assert (sum(param.grad.numel() for param in params) == 124_439_808) == (memory > 10**8)


def drop_a_program(run, self, name, programs, arguments, warps):
    arguments[3].zero_()
    run(self, name, programs - 1, arguments, warps)


def write_past_the_end(run, self, name, programs, arguments, warps):
    longer = arguments[1].clone()
    longer[-1, SegmentField.LENGTH] += 1
    run(self, name, programs, (arguments[0], longer, *arguments[2:]), warps)


def fail_to_compile(*_):
    raise OSError("no C compiler")


@interpreted
@pytest.mark.parametrize(
    ("kernel", "fault", "message"),
    [
        ("read", drop_a_program, r'"norm of order 1": it gave \S+ where float64 gives'),
        ("scale", write_past_the_end, '"scale by a float64 factor": it changed 1 of the elements outside its tensors'),
        ("fold", fail_to_compile, '"norm of order 1 of each tensor": OSError: no C compiler'),
    ],
)
def test_a_fault_gives_status_1_and_the_variants_name(kernel, fault, message, monkeypatch, capsys):
    run = Launcher._run
    monkeypatch.setattr(
        Launcher,
        "_run",
        lambda self, name, *rest: fault(run, self, name, *rest) if name == kernel else run(self, name, *rest),
    )
    status, lines = outcome(capsys)
    assert status == 1 and re.match(f"FAILED: triton kernels, float32, {message}", lines[-2])
    assert lines[-1].startswith(DO_NOT)


def test_bits_that_differ_from_torchs_give_status_1(monkeypatch, capsys):
    without_gpu(monkeypatch)
    monkeypatch.setattr(exact, "_scale_on_host_", lambda back_end, factor: back_end.scale_(factor * (1 + 2**-22)))
    status, lines = outcome(capsys)
    assert status == 1 and '"clip_grad_norm_ on float32": its bits differ' in lines[-2]


def parameters_of(kernel):
    return inspect.signature(getattr(launcher.kernels(), kernel).fn).parameters


@pytest.fixture
def launched(monkeypatch):
    """Kernels do nothing, and each launch adds what Triton would compile it for: constants, types and `None`s."""
    found = set()

    def record(self, name, programs, arguments, warps):
        kinds = [a.dtype if isinstance(a, torch.Tensor) else float if isinstance(a, float) else a for a in arguments]
        found.add((name, *zip(parameters_of(name), kinds, strict=True)))

    monkeypatch.setattr(Launcher, "_run", record)
    monkeypatch.setattr(Launcher, "_empty", lambda self, *shape: torch.ones(shape, dtype=torch.float64))
    return found


@pytest.fixture
def reached(launched):
    for dtype in launcher.DTYPES:
        for check in variants.checks(TritonBackEnd, dtype, CPU).values():
            with pytest.raises(variants.WrongResultError):  # Each check must notice a kernel that does nothing.
                check()
    found = set(launched)
    launched.clear()
    return found


@interpreted
def test_it_reaches_each_kernel_with_each_combination_of_its_options(reached):
    """A new kernel or parameter has no entry here, and fails until the command runs it."""
    module, double = launcher.kernels(), torch.float64
    options = {
        **dict.fromkeys(["addresses", "segments"], (torch.int64,)),
        **dict.fromkeys(["powers", "partials"], (double,)),
        **dict.fromkeys(["ROWS", "LARGEST"], (False, True)),
        "owners": [torch.int32],
        "factors": [double, *NARROW],
        "bound": [None, float],
        "only_if": [None, torch.bool],
        "ORDER": launcher.ORDERS.values(),
        "TYPE": module.TYPES.values(),
    }

    def can_be_launched(name, given):
        if given.get("ROWS"):
            return given.get("ORDER", 2) == 2 and given.get("factors", double) == double
        if name == "read":
            return given["bound"] is None or given["ORDER"] == 2
        return given.get("bound", float) is not None

    names = [name for name, value in vars(module).items() if type(value) is type(module.read) and name[0] != "_"]
    every = {
        (name, *given.items())
        for name in names
        for values in itertools.product(*[options[parameter] for parameter in parameters_of(name)])
        if can_be_launched(name, given := dict(zip(parameters_of(name), values, strict=True)))
    }
    assert reached == every


@interpreted
def test_no_call_launches_a_variant_that_it_does_not_reach(reached, launched, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "triton")
    monkeypatch.setattr(choice, "_passed", {(CPU, dtype) for dtype in NARROW})
    for dtypes, accelerator in itertools.product([*zip(NARROW), NARROW], (False, True)):
        monkeypatch.setattr(exact, "_is_accelerator", lambda device, answer=accelerator: answer)
        model = nn.ParameterList(torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in [(2, 20_000), (3,)])
        for param in model:
            param.grad = torch.ones_like(param)
        rules = [Norm(1.0, 1), Value(0.5), AGC(0.1), AGC(0.1, unitwise=True), Chain(Value(0.5), Norm(1.0))]
        for rule in [*rules, Groups({"first": ([model[0]], Value(0.5))}, rest=Norm(1.0))]:
            Clipper(model, rule).clip()
        for order, flag in itertools.product((1, 2, 3, "inf"), (False, True)):
            distclip.clip_grad_norm_(model, 1.0, order, precise=flag)
            distclip.named_grad_norms(model, order)
            distclip.clip_grad_agc_(model, 0.1, unitwise=flag)
        for dtype in (torch.int64, torch.float64, *NARROW):
            distclip.clip_grads_with_norm_(model, 1.0, torch.tensor(3, dtype=dtype))
        distclip.clip_grad_value_(model, 0.5)
    assert launched <= reached and len(launched) > 0.8 * len(reached)
