"""This checks that each of a watched script's calls has clipped by the right norm."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.recorded_calls import RecordedCall
from distclip._diagnose.verdict.replicas import Namesake, namesakes_in
from distclip._history.record import Record
from distclip._util.wording import figure, listed, rank_list, spoken

_LARGEST = 1e19  # A run that diverges passes norms whose squares overflow float32, which is no fault of its clipping.
_EPSILON = 2e-6  # Scripts add up to 1e-6 to a norm.
_SEPARATE_MODELS = (
    "Ranks hold different whole tensors, and each clips by the norm of its own. That is right for separate models. "
    "If they are stages or experts of one, pass a Topology to distclip's clip_grad_norm_, or sum the squared norms "
    "over them."
)


class _Wrong(NamedTuple):
    step: int
    rank: int
    used: float
    right: float
    is_local: bool
    function: str


class NormCheck:
    """It compares the norm that each call used with those that the ranks' local norms add up to."""

    def __init__(self, record: Record) -> None:
        assert record.tensors is not None
        self._record = record
        self._tensor_of = record.tensors.tensor_of
        self._norm_of = functools.lru_cache(64)(lambda tensors: record.norm_of(sorted(tensors)))
        self._held = [*map(frozenset, self._tensor_of)]
        self._all = frozenset(range(len(record.snapshot.names)))
        counts = torch.bincount(torch.cat(record.indices))
        self._is_whole = (counts == len(record.files)) & (not record.missing)  # All ranks have these steps.

    def norm_of_call(self, call: RecordedCall) -> Tensor:
        """The norm of its tensors, as they were before any clipping, and without a loss scale."""
        return self._norm_of(call.tensors)[call.indices]

    def has_unscaled_norm(self, call: RecordedCall, rows: Tensor) -> bool:
        is_given = call.site.function.endswith("with_norm_")
        return is_given and bool(self._near(call, self._used(call), self.norm_of_call(call))[rows].all())

    def mistakes(self, calls: Sequence[RecordedCall], spared: Tensor) -> Iterator[Finding]:
        """The findings on wrong norms, in all but the `spared` steps."""
        clipped = frozenset[int]().union(*{call.tensors_of_step for call in calls})
        steps = self._record.snapshot.field("step")
        lacks_tensors = [not clipped <= held for held in self._held]
        wrong: dict[str, list[_Wrong]] = {}
        wrong_steps: dict[str, Tensor] = {}
        for call in calls:
            if call.site.limits not in ("norm", "rule"):
                continue
            where = call.site.where
            used = self._used(call)
            total = self._record.snapshot.field("norm")[call.indices]
            judged = call.field("limit").isfinite() & ~spared[call.indices]
            judged &= call.field("local").isfinite() & (total * call.field("loss_scale") < _LARGEST)
            if (judged & used.isnan() & self._is_whole[call.indices]).any():
                yield _doubt(f"The norm that the call at {where} clips by could not be read.", where)
            judged &= ~used.isnan()
            if not judged.any():
                continue
            unexplained = judged
            for norms in self._right_norms(call, calls, clipped):
                unexplained = unexplained & ~self._near(call, used, norms)
                if not unexplained.any():
                    break
            if lacks_tensors[call.file] and not call.site.is_repeat:
                yield from self._clipped_separately(call, clipped, judged & ~unexplained)
            if not unexplained.any():
                continue
            right = self._norm_at_the_call(call)
            # Where parts are missing, the norm is known to be at least that of the others.
            is_certain = unexplained & ~right.isnan() & (self._is_whole[call.indices] | (used < right))
            if is_certain.any() and call.site.has_unwrapped and self._namesakes[call.file]:
                yield self._about_unshared_tensors(call)._replace(is_certain=True)
            elif is_certain.any():
                row = int(is_certain.nonzero()[0])
                first = _Wrong(
                    step=int(steps[call.indices[row]]),
                    rank=self._record.files[call.file].rank,
                    used=float(used[row]),
                    right=float(right[row]),
                    is_local=bool(self._near(call, used, call.field("local"))[row]),
                    function=call.site.function,
                )
                wrong.setdefault(where, []).append(first)
                wrong_steps.setdefault(where, torch.zeros_like(spared))[call.indices[is_certain]] = True
            elif right[unexplained].isnan().all() and self._is_whole[call.indices][unexplained].any():
                what = (
                    f"The call at {where} clips sharded gradients that an earlier call has changed, or by another "
                    "norm_type, and the record does not hold their norm at that point."
                )
                yield _doubt(what, where)
        for where, found in wrong.items():
            if found[0].function.startswith("accelerator.") and not any(each.used for each in found):
                what = f"The call at {where} clips nothing, as accelerate's does when it is given one bare tensor."
                yield Finding(what, ("Pass a list of tensors, as in [weight].",), kind="no_effect", about=where)
                continue
            text = _text(where, sorted(found), int(wrong_steps[where].sum()), len(steps))
            yield Finding(text, kind="wrong_norm", about=where)

    def _clipped_separately(self, call: RecordedCall, clipped: frozenset[int], rows: Tensor) -> Iterator[Finding]:
        """For a rank that lacks some of the tensors, and has used a norm that is right for its own in these rows."""
        used = self._used(call)
        together = [self._near(call, used, norms) for norms in self._norms_of_all_ranks(call, clipped)]
        rows = rows & ~torch.stack(together).any(0)
        if not rows.any():
            return
        # distclip's own calls refuse a stage unless their topology says what is meant.
        function = call.site.function
        is_meant = function in ("distclip.clip_grad_norm_", "distclip.Clipper")
        if len(call.tensors) == 1:  # A call on one of several tensors does not aim at the model's norm.
            is_meant = function.startswith("distclip") or len(self._held[call.file]) > 1
        own = self._near(call, used, self._norm_at_the_call(call))
        if call.site.is_of_a_stage and not is_meant and (rows & own & self._is_whole[call.indices]).any():
            what = f"The call at {call.site.where} clips each stage of a pipeline by its own norm, not by the model's."
            cure = "Call distclip.clip_grad_norm_(stage, max_norm, topology=distclip.Topology(pipeline=group)) instead."
            yield Finding(what, (cure,), kind="wrong_norm", about="separately")
        else:
            yield self._about_unshared_tensors(call)

    def _about_unshared_tensors(self, call: RecordedCall) -> Finding:
        """Tensors that began with the same weights on two ranks were meant as replicas, and not as stages."""
        twins = self._namesakes[call.file]
        fingerprints = [
            (self._record.files[call.file].fingerprints(ours), self._record.files[other].fingerprints(theirs))
            for ours, other, theirs in twins
        ]
        began_alike = [ours.weight.is_near(theirs.weight) for ours, theirs in fingerprints if ours and theirs]
        if not (twins and (call.site.has_unwrapped or (began_alike and all(began_alike)))):
            return _doubt(_SEPARATE_MODELS, "separately")
        names = listed([spoken(self._record.files[call.file].columns[ours].name) for ours, _, _ in twins], 3)
        what = f"Nothing averages the gradients of {names}, so each rank clips its own, and the copies drift apart."
        cures = (
            "Add such layers, as an adapter's, before you wrap the model, or average their gradients before the call.",
            "If they are private experts, declare a distclip.Split of them.",
        )
        kind = "unsynchronised" if all(began_alike) else "wrong_norm"
        return Finding(what, cures, kind=kind, is_certain=False, about="separately")

    def _used(self, call: RecordedCall) -> Tensor:
        if not call.site.partial:
            return call.field("norm")
        return self._record.call_sum(call.site.partial, call.number, "norm", call.site.order)[call.indices]

    @staticmethod
    def _near(call: RecordedCall, used: Tensor, norms: Tensor) -> Tensor:
        return (used - norms).abs() <= call.site.rounding * norms + _EPSILON

    def _norm_at_the_call(self, call: RecordedCall) -> Tensor:
        """The norm of its gradients as it found them. It is NaN where the files do not tell."""
        file = self._record.files[call.file]
        cuts = {column.cuts for first, end in call.site.columns for column in file.columns[first:end]}
        if cuts <= {()}:
            return call.field("local")
        if not call.site.is_repeat and (call.field("loss_scale") == 1).all():
            return self.norm_of_call(call)
        groups, *other_cuts = cuts
        if len(groups) == 1 and not other_cuts:
            return self._record.call_sum(file.groups[groups[0]], call.number, "local", call.site.order)[call.indices]
        return self.norm_of_call(call) * (math.nan if call.site.is_repeat else call.field("loss_scale"))

    def _right_norms(
        self, call: RecordedCall, calls: Sequence[RecordedCall], clipped: frozenset[int]
    ) -> Iterator[Tensor]:
        """The norms that the call may rightly use, the likeliest first."""
        yield self._norm_at_the_call(call)
        if call.site.order == float(self._record.snapshot.field("order")[call.indices[0]]):
            for tensors in (call.tensors, call.tensors_of_step, self._held[call.file]):
                yield from self._either_scale(call, tensors)
            yield from self._norms_of_all_ranks(call, clipped)
            yield from self._either_scale(call, self._tensors_with_the_same_norm(call, calls))

    def _norms_of_all_ranks(self, call: RecordedCall, clipped: frozenset[int]) -> Iterator[Tensor]:
        for tensors in dict.fromkeys([clipped, self._all, clipped - self._tied, self._all - self._tied]):
            yield from self._either_scale(call, tensors)

    def _either_scale(self, call: RecordedCall, tensors: frozenset[int]) -> Iterator[Tensor]:
        norms = self._norm_of(tensors)[call.indices]
        yield norms
        yield norms * call.field("loss_scale")

    def _tensors_with_the_same_norm(self, call: RecordedCall, calls: Sequence[RecordedCall]) -> frozenset[int]:
        """Those of the calls that ended with this one's norm, as the stages of one of several pipelines do."""
        if call.site.partial or not call.site.function.endswith(("with_norm_", "Clipper", "distclip.clip_grad_norm_")):
            return call.tensors
        row = int(call.field("norm").nan_to_num(0, 0).argmax())
        index = call.indices[row]
        norm = call.field("norm")[row]
        same = {other.tensors for other in calls if (other.field("norm")[other.indices == index] == norm).any()}
        return call.tensors.union(*same)

    @functools.cached_property
    def _namesakes(self) -> list[list[Namesake]]:
        return namesakes_in(self._record)

    @functools.cached_property
    def _tied(self) -> frozenset[int]:
        """The tensors that another rank holds too under another name, with the same weights and gradient."""
        firsts: dict[object, tuple[int, int]] = {}
        tied = set()
        for index, (file, tensor_of) in enumerate(zip(self._record.files, self._tensor_of, strict=True)):
            for column, tensor in enumerate(tensor_of):
                prints = file.fingerprints(column)
                if prints and prints.grad.square:
                    digits = [f"{each.norm:.5g} {each.projections[0]:.5g}" for each in prints]
                    holder, first = firsts.setdefault((file.columns[column].shape, *digits), (index, tensor))
                    if holder != index and first != tensor:
                        tied.add(tensor)
        return frozenset(tied)


def _doubt(what: str, about: str) -> Finding:
    return Finding(what, kind="wrong_norm", is_certain=False, about=about)


def _text(where: str, found: list[_Wrong], count: int, steps: int) -> str:
    first = found[0]
    used = {each.rank: each.used for each in found if each.step == first.step}
    digits = 3 if all(figure(norm) != figure(first.right) for norm in used.values()) else 6
    parts = [f"rank {rank} used {norm:.{digits}g}" for rank, norm in [*used.items()][:2]]
    if len(used) > 1 and len(set(used.values())) == 1:
        parts = [f"{rank_list(used)} used {first.used:.{digits}g}"]
    seen = (
        f"In step {first.step:,} {' and '.join(parts)}, where the norm was {first.right:.{digits}g}. "
        f"It is wrong in {count:,} of {steps:,} steps."
    )
    if first.is_local:
        cure = "Call distclip.clip_grad_norm_(model, max_norm) instead, or under FSDP1 model.clip_grad_norm_(max_norm)."
        return f"The call at {where} clips by the norm of each rank's own shard. {seen} {cure}"
    if first.function.startswith("distclip") and not first.function.endswith("with_norm_"):
        cure = "distclip.audit(model, topology=...) tells what its topology counts twice or leaves out."
    elif first.used == math.inf:
        cure = (
            "It has overflowed the gradients' dtype; distclip.clip_grad_norm_(model, max_norm, precise=True) does not."
        )
    else:
        cure = "Count each gradient once, and take the norm just before clipping, as distclip.clip_grad_norm_ does."
    return f"The call at {where} clips by a wrong norm. {seen} {cure}"
