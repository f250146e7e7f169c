"""A remark is something that one rank could tell by itself. This turns each into a finding or a doubt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict import deepspeed_findings
from distclip._history.reader import RankFile

_CLIP_IN_BETWEEN = "Clip between backward() and step()."


def _certain(kind: str, what: str, cure: str) -> Finding:
    return Finding(what, (cure,), kind=kind)


def _doubt(kind: str, what: str, *cures: str) -> Finding:
    return Finding(what, cures, kind=kind, is_certain=False)


def cut_short(what: str, *cures: str) -> Finding:
    """A part of the run is missing from the record, which no flag can make up for."""
    return _doubt("unseen", what, *cures)._replace(may_be_allowed=False)


REMARKS = {
    **deepspeed_findings.REMARKS,
    "spent": _certain(
        "no_effect",
        "The call at {where} gets a generator that has been read before, so it clips nothing.",
        "Pass model.parameters() anew in each call, or keep a list.",
    ),
    "late": _certain(
        "no_effect",
        "The call at {where} comes after the optimizer has stepped with the unclipped gradients.",
        _CLIP_IN_BETWEEN,
    ),
    "before_backward": _certain(
        "no_effect",
        "The call at {where} comes before the backward pass that makes the gradients, so it clips nothing.",
        _CLIP_IN_BETWEEN,
    ),
    "before_assignment": _certain(
        "no_effect",
        "The call at {where} finds no gradients, since the script puts them into .grad only afterwards.",
        "Clip after they have been assigned or copied.",
    ),
    "main_grad": _certain(
        "no_effect",
        "The call at {where} reads .grad, but the gradients are in main_grad, so it clips nothing.",
        "Use the framework's own clipping, such as Megatron-LM's --clip-grad, or copy them to .grad first.",
    ),
    "bad_limit": _certain(
        "bad_limit",
        "The call at {where} has a limit of {names}, which erases or corrupts every gradient.",
        "Pass a limit above zero. To turn clipping off, pass inf or leave the call out.",
    ),
    "left_out": _certain(
        "left_out",
        "The call at {where} clips only some of an optimizer's gradients, and {names} went into the step unclipped.",
        "Pass all of that optimizer's parameters; distclip.clip_grad_norm_ also takes sparse gradients.",
    ),
    "no_gradients": _doubt(
        "no_effect",
        "The call at {where} got no gradient, and an optimizer stepped unclipped.",
        "If it should clip those, pass that optimizer's parameters. Wrapping or copying a model makes new ones.",
    ),
    "piling_up": _doubt(  # Later formats measure this.
        "extra_gradients",
        "The norm of the call at {where} counts gradients that no optimizer holds, and that add up from step to step.",
        "Freeze those parameters, or clip only the optimizer's.",
    ),
    "partial_gradients": _doubt(
        "wrong_norm",
        "Some gradients are Partial, or placed unlike their parameters. Their norm cannot be added up from the ranks' "
        "own, so the norms below are not exact.",
        "distclip.audit checks such a model.",
    ),
    "captured": _doubt(
        "unseen",
        "The script trains inside a CUDA graph, whose replays cannot be watched.",
        "Run a few steps without the graph.",
    ),
    "compiled": _doubt(
        "unseen",
        "The script clips or steps inside torch.compile, so that part is not checked.",
        "Run a few steps with TORCH_COMPILE_DISABLE=1.",
    ),
    "opacus": _doubt(
        "unseen",
        "Opacus clips each sample's gradient, and replaces .grad by their noisy sum inside its step. distclip cannot "
        "see that clipping, and a call before the step has no effect.",
        "Set the limit by Opacus's max_grad_norm, and remove any other clipping call.",
    ),
    "failure": cut_short("distclip could not look at some steps on {ranks}. {names}"),
    "too_many_records": cut_short("The script trains too many sets of parameters; the later are left out."),
    "threads": cut_short(
        "The script trains in several threads. Reading a gradient that another thread may be zeroing can crash, so "
        "distclip stopped watching when the second began.",
        "Run a few steps in one thread, or give each its own process.",
    ),
    # Only format 1 has these.
    "too_early": _doubt("no_effect", "A backward pass came between the call at {where} and the optimizer's step."),
    "never_unscaled": _doubt("still_scaled", "The call at {where} seems to get gradients that have the loss scale."),
}
# After these, the script may well clip where no call can be seen.
HIDE_CLIPPING = {"captured", "compiled", "opacus", *deepspeed_findings.UNCHECKED}


def finding_for(remark: str, where: str) -> Finding:
    template = REMARKS[remark]
    if "{where}" not in template.what:  # All places then make one finding.
        return template
    return template._replace(what=template.what.replace("{where}", where), about=where)


def from_remarks(files: Sequence[RankFile]) -> Iterator[Finding]:
    for file in files:
        for remark in file.remarks:
            if remark.name in REMARKS:
                yield finding_for(remark.name, remark.where)._replace(names=remark.details, ranks=[file.rank])
