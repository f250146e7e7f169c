"""A Clipper's record on disk, `read_records`, and spikes."""

import copy
import math
import os
import pickle
import random
import resource
import signal
import statistics
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distclip
from distclip import Clipper, Norm, Spike, Topology, read_records
from distclip._history import format
from distclip._history.writer import writer
from models import batch, loss, mlp, wrapped
from ranks import FIXTURES, on_ranks, run


def train(clipper, model, norms):
    for norm in norms:
        for param in model.parameters():
            param.grad = torch.full_like(param, norm / param.numel() ** 0.5)
        clipper.clip()


def recorded(norms, **options):
    model = nn.Linear(4, 1, bias=False)
    train(clipper := Clipper(model, Norm(1), **options), model, norms)
    return clipper


def only_file(folder):
    writer().flush()
    (path,) = folder.rglob("*.distclip")
    return path


@pytest.mark.filterwarnings("ignore:.*in a row")
def test_spikes_follow_their_definition_in_memory_and_on_disk(tmp_path):
    draw = random.Random(0)
    norms = [draw.choice([0, math.nan, math.inf, 3, 9, *[1] * 20]) * draw.uniform(1, 1.5) * 0.99**s for s in range(150)]
    norms[9] = norms[10] = 100
    expected = []
    for step, norm in list(enumerate(norms))[10:]:
        usual = statistics.median(each for each in norms[max(step - 25, 0) : step + 26] if 0 < each < math.inf)
        if math.isfinite(norm) and norm >= 2 * usual:
            expected.append(Spike(step, norm, norm / usual))
    expected.sort(key=lambda spike: -spike.ratio)
    history = recorded(norms, record=tmp_path).history
    for each in (history, *read_records(tmp_path)):
        assert len(expected) > 5 and each.spikes(1000) == [pytest.approx(spike) for spike in expected]
        assert each.spikes() == each.spikes(1000)[:5] and each.spikes(0) == []
    assert [spike.step for spike in recorded([1] * 32 + [5] + [1] * 7, history=10).history.spikes()] == [32]
    assert recorded([], history=3).history.spikes() == []


def test_a_spike_is_measured_against_near_steps_only():
    model = nn.Linear(4, 1, bias=False)
    clipper = Clipper(model, Norm(1), history=100)
    train(clipper, model, [1] * 30)
    clipper.history.next_step = 1000
    train(clipper, model, [10] * 3)
    assert clipper.history.spikes() == []


def test_a_record_has_every_step_and_answers_as_the_ring_does(tmp_path):
    model = mlp()
    clipper = Clipper(model, Norm(0.1), history=3, by_rank=True, record=tmp_path / "below")
    assert not (tmp_path / "below").exists()
    seen = {}
    for step in range(6):
        model.zero_grad()
        loss(model, batch(len(seen), 0)).backward()
        clipper.history.next_step = step
        clipper.clip()
        seen[step] = clipper.history.norms(), clipper.history.by_rank(-1), clipper.history.norms(depth=1)
    (history,) = read_records(tmp_path)
    for step, expected in [*seen.items(), (-1, seen[5])]:
        found = history.norms(step), history.by_rank(step), history.norms(step, depth=1)
        assert found == tuple(map(pytest.approx, expected)) and list(found[0]) == list(expected[0])
    assert isinstance(history, distclip.History) and "Norm clipped it to 0.1." in history.explain()


def test_beside_a_record_the_history_keeps_a_thousand_steps(tmp_path):
    with pytest.raises(IndexError, match="holds 1,000 from 1 to 1,000"):
        recorded([1] * 1001, record=tmp_path).history.norms(0)


def test_a_record_follows_a_model_that_changes_and_a_copy_makes_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.ParameterDict({"a": torch.ones(1)})
    clipper = Clipper(model, Norm(1), record="here")
    monkeypatch.chdir("/")
    train(clipper, model, [1])
    model["b"] = nn.Parameter(torch.ones(1))
    train(clipper, model, [2])
    for twin, copied in (copy.deepcopy((model, clipper)), pickle.loads(pickle.dumps((model, clipper)))):
        train(copied, twin, [3])
    first, *copies = read_records(tmp_path / "here")
    assert [first.norms(0), first.norms(1), first.next_step] == [{"a": 1}, {"a": 2, "b": 2}, 2]
    assert [each.norms(2) for each in copies] == [{"a": 3, "b": 3}] * 2


def test_steps_reach_the_file_with_no_further_call(tmp_path):
    recorded([1, 2], record=tmp_path)
    for thread in threading.enumerate():
        if thread.name == "distclip record":
            thread.join()  # It ends when it has nothing left to write.
    (path,) = tmp_path.rglob("*.distclip")
    with open(path, "rb") as file:
        assert [kind for kind, *_ in format.frames(file, path.stat().st_size)].count(format.ROW) == 2


@pytest.mark.parametrize("back_to", [12, 15])
def test_the_steps_before_a_rewind_stay_as_a_record_of_their_own(back_to, tmp_path):
    model = nn.Linear(4, 1, bias=False)
    clipper = Clipper(model, Norm(1), record=tmp_path)
    train(clipper, model, [1] * 15 + [50])
    clipper.history.next_step = back_to
    train(clipper, model, [2] * 5)
    before, after = read_records(tmp_path)
    assert [spike.step for spike in before.spikes()] == [15]
    assert (after.norms(15), after.next_step) == ({"weight": 2}, back_to + 5)


def _with_a_full_disk(folder, room, first):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    model = nn.ParameterDict({"a": torch.ones(1)})
    clipper = Clipper(model, Norm(1), record=folder)
    train(clipper, model, [1] * first)
    writer().flush()
    model["b"] = nn.Parameter(torch.ones(1))  # The later rows need the note on this, which is among the lost ones.
    size = sum(path.stat().st_size for path in folder.rglob("*.distclip"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(RuntimeWarning, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + room, limits[1]))
        train(clipper, model, [2] * 3)
        writer().flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(clipper, model, [3] * 2)
    writer().flush()


@pytest.mark.parametrize(("room", "first"), [(0, 0), (30, 0), (30, 2)])
def test_a_disk_that_fails_once_loses_only_those_steps(room, first, tmp_path):
    run(1, _with_a_full_disk, tmp_path, room, first)
    (history,) = read_records(tmp_path)
    assert [history.norms(step) for step in range(first)] == [{"a": 1}] * first
    assert [history.norms(first + step) for step in (3, 4)] == [{"a": 3, "b": 3}] * 2


def test_a_torn_end_is_ignored_and_any_other_damage_is_named(tmp_path):
    recorded([1, 2, 3], record=tmp_path)
    path = only_file(tmp_path)
    data, row = path.read_bytes(), 77
    for torn in (data[:-1], data[: -row + 3], data[:-row] + bytes(500), data[:-20] + bytes(20)):
        path.write_bytes(torn)
        assert read_records(tmp_path)[0].next_step == 2
    for length in (0, 5, 30):
        path.write_bytes(data[:length])
        assert read_records(tmp_path) == []
    newer = data.replace(format.PREAMBLE, format.MAGIC + b"\4\0\0\0")
    cases = [(pickle.dumps({}), "is not a distclip record"), (newer, "version 4 .* upgrade")]
    cases += [
        (data[:at] + bytes([data[at] ^ 64]) + data[at + 1 :], "is damaged") for at in range(20, len(data) - row, 3)
    ]
    cases += [(format.PREAMBLE + format.note(kind="run"), "does not follow the format")]
    for contents, words in cases:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"{path.name} .*{words}"):
            read_records(tmp_path)


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_disk_that_fails_gives_one_warning_and_training_goes_on(action, tmp_path, capsys):
    model = nn.Linear(4, 1, bias=False)
    clipper = Clipper(model, Norm(1), record=tmp_path)
    train(clipper, model, [1])
    only_file(tmp_path).unlink()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        for _ in range(2):
            train(clipper, model, [2, 3])
            writer().flush()
    said = "".join(str(each.message) for each in caught) + capsys.readouterr().err
    assert said.count("cannot write its record") == 1 and clipper.history.next_step == 5


@pytest.mark.parametrize(
    ("folder", "error", "words"),
    [(True, TypeError, "path of a folder"), ("", ValueError, "no folder"), (__file__, ValueError, "is a file")],
)
def test_a_bad_folder_is_refused(folder, error, words):
    with pytest.raises(error, match=words):
        Clipper(mlp(), Norm(1), record=folder)
    with pytest.raises(FileNotFoundError, match="no folder nowhere"):
        read_records("nowhere")


def test_a_history_that_does_not_fit_names_itself_and_works_once_there_is_room(monkeypatch):
    model = nn.Linear(4, 1, bias=False)
    clipper = Clipper(model, Norm(1), history=5)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "pad", lambda *args, **kwargs: torch.empty(2**60))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="Pass a shorter `history`"):
                train(clipper, model, [2])
    assert float(model.weight.grad.norm()) == 2
    train(clipper, model, [2])
    assert clipper.history.norms(0) == {"weight": 2}


def test_reading_a_step_takes_only_that_step_from_the_ring():
    ring = recorded([1, 2, 3, 4, 5], history=4).history._ring
    assert [ring.snapshot(step).field("norm").tolist() for step in (-1, 2, None)] == [[5], [3], [2, 3, 4, 5]]
    assert ring.snapshot().matrix is ring._tensors["norms"]


def all_written():
    writer().flush()
    dist.barrier()


@on_ranks(2)
def test_ranks_with_the_same_norms_write_them_once(tmp_path):
    for kind in ("ddp", "fsdp1", "fsdp2"):
        model, folder = wrapped(kind), tmp_path / kind
        clipper = Clipper(model, Norm(1), by_rank=True, record=folder)
        for step in range(40):
            model.zero_grad()
            (loss(model, batch(0, 0)) * (20 if (step, dist.get_rank()) == (20, 1) else 1)).backward()
            clipper.clip()
        own = clipper.history.by_rank(20)
        all_written()
        sizes, count = (
            [next(folder.rglob(f"rank{rank}-*")).stat().st_size for rank in (0, 1)],
            len(clipper.history.norms()),
        )
        assert sizes[1] < 40 * 100 and 40 * 4 * count < sizes[0] - sizes[1] < 41 * 4 * count + 60 * count
        (history,) = read_records(folder)
        assert history.norms(20) == pytest.approx(clipper.history.norms(20)) and history.by_rank(20) == pytest.approx(
            own
        )
        assert history.explain(by_rank=True) == clipper.history.explain(by_rank=True)
        if dist.get_rank() == 0:
            next(folder.rglob("rank0-*")).unlink()
            with pytest.warns(UserWarning, match="no file of rank 0"):
                (history,) = read_records(folder)
            assert history.spikes()[0].step == 20 and history.norms() == {} and math.isnan(history.by_rank()[0])
            assert "missing for rank 0" in history.explain()


@on_ranks(2)
def test_stages_make_one_record_and_separate_models_their_own(tmp_path):
    rank, model = dist.get_rank(), nn.Linear(4, 1, bias=False)
    if rank:
        recorded([7], record=tmp_path / "stages")
    clipper = Clipper(model, Norm(1), topology=Topology(pipeline=dist.group.WORLD), record=tmp_path / "stages")
    train(clipper, model, [3 + rank])
    recorded([1 + rank], record=tmp_path / "apart")
    all_written()
    found = [history.norms() for history in read_records(tmp_path / "stages")]
    assert sorted(found, key=len) == [{"weight": 7}, {"weight (rank 0)": 3, "weight (rank 1)": 4}]
    assert sorted(history.norms()["weight"] for history in read_records(tmp_path / "apart")) == [1, 2]
    assert len(os.listdir(tmp_path / "stages")) == 1


@on_ranks(2)
def test_a_dropped_pass_is_kept_with_its_rank(tmp_path):
    rank = dist.get_rank()
    model = nn.Linear(4, 1, bias=False)
    clipper = Clipper(model, Norm(1), record=tmp_path, drop_outliers=True)
    for factors in ([1.0] * 20, [1.0, *[1000.0] * 2 * rank]):
        model.zero_grad()
        for factor in factors:
            (factor * model(torch.ones(4))).sum().backward()
        clipper.clip()
    all_written()
    line = "Rank 1 dropped 2 backward passes."
    assert clipper.history.explain(1).endswith(line) == bool(rank) and "dropped" not in clipper.history.explain(0)
    assert read_records(tmp_path)[0].explain(1).endswith(line)


def _through(framework, folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    import accelerate
    import lightning
    import transformers

    from distclip.integrations.accelerate import AcceleratorClipper
    from distclip.integrations.lightning import ClipCallback
    from distclip.integrations.transformers import attach
    from models import Regression

    class Task(Regression, lightning.LightningModule):
        def training_step(self, inputs):
            return self(inputs)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    if framework == "accelerate":
        accelerator, model = accelerate.Accelerator(cpu=True), mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for _ in range(2):
            clipper = AcceleratorClipper(accelerator, model, optimizer, Norm(1), record=folder)
            for step in range(3):
                accelerator.backward(loss(model, batch(step, 0)))
                clipper.step()
    elif framework == "lightning":
        clipper, options = ClipCallback(Norm(1), record=folder), dict(logger=False, enable_checkpointing=False)
        for _ in range(2):
            trainer = lightning.Trainer(accelerator="cpu", max_steps=3, callbacks=[clipper], **options)
            trainer.fit(Task(), torch.utils.data.DataLoader(batch(0, 0)))
    else:
        settings = transformers.TrainingArguments(str(folder), max_steps=3, use_cpu=True, save_strategy="no")
        trainer = transformers.Trainer(Task(), settings, train_dataset=[{"inputs": row} for row in batch(0, 0)])
        clipper = attach(trainer, Norm(1), record=folder)
        for _ in range(2):
            trainer.train()
    first, second = read_records(folder)
    assert (
        second.norms() == pytest.approx(clipper.history.norms()) and first.next_step == clipper.history.next_step >= 3
    )


@pytest.mark.slow
@pytest.mark.preload("distclip.integrations.transformers", "distclip.integrations.lightning")
@pytest.mark.parametrize("framework", ["accelerate", "transformers", "lightning"])
def test_each_run_of_an_integration_makes_one_record(framework, tmp_path):
    run(1, _through, framework, tmp_path)


def test_the_first_version_of_the_format_is_read():
    """The files stand for users' records: never write them again."""
    (history,) = read_records(FIXTURES / "records" / "clipper")
    assert [spike.step for spike in history.spikes()] == [20] and history.norms(20)["weight"] == pytest.approx(21)
    assert history.by_rank(20) == pytest.approx([2, 40])
