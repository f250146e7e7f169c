"""This judges a script that leaves its clipping to a DeepSpeed engine, and words what cannot be checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.recorded_calls import RecordedCall
from distclip._history.format import DEEPSPEED
from distclip._history.record import Record
from distclip._util.wording import figure

_ROUNDING = 0.03  # DeepSpeed may take its norm in 16 bits.
_SET_THE_LIMIT = 'Set "gradient_clipping" in the DeepSpeed configuration, and remove the call.'
_WHAT_IS_CHECKED = "distclip checks ZeRO stages 1 to 3 with no pipeline, mpu, offload or Muon."


def _no_effect(what: str, cure: str = _SET_THE_LIMIT, is_certain: bool = True) -> Finding:
    return Finding(what, (cure,), kind="no_effect", is_certain=is_certain)


def _unseen(what: str, cure: str) -> Finding:
    return Finding(what, (cure,), kind="unseen", is_certain=False)


def _unchecked(reason: str, cure: str = _WHAT_IS_CHECKED) -> Finding:
    return _unseen(f"DeepSpeed's step at {{where}} is not checked, and its norms are not recorded. {reason}", cure)


REMARKS = {
    "deepspeed": _no_effect("The call at {where} clips nothing, since DeepSpeed keeps the gradients out of .grad."),
    "beside_deepspeed": _no_effect(
        "The call at {where} clips parameters of a DeepSpeed engine, which may step on other copies of the gradients.",
        is_certain=False,
    ),
    "deepspeed_other_limit": _no_effect(
        "Under DeepSpeed, accelerate discards the limit of the call at {where}, and the engine clips by its own. "
        "The call's limit and the engine's are {names}."
    ),
    "deepspeed_other_order": _no_effect(
        "Under DeepSpeed, accelerate discards the norm_type of {names} in the call at {where}.",
        "The engine clips only by the L2 norm, so choose a limit for that one.",
    ),
    "deepspeed_overwritten": _unseen(
        "DeepSpeed's optimizer does not use the configured limit, as happens when a checkpoint brings its own. "
        "The configured limit and the one in use are {names}, where inf is no clipping.",
        "After load_checkpoint(), set engine.optimizer.clip_grad = engine.gradient_clipping().",
    ),
    "deepspeed_pipeline": _unchecked("It runs a pipeline, whose norm may count only the first stage."),
    "deepspeed_mpu": _unchecked("It has an mpu, and only that knows which ranks hold copies of a gradient."),
    "deepspeed_muon": _unchecked("With Muon it measures and clips the orthogonalised update, not the gradients."),
    "deepspeed_stage_0": _unchecked("Without ZeRO, the norm that it reports may still have the loss scale."),
    "deepspeed_offload": _unchecked("With offload, it may leave the clipping to its optimizer's kernel."),
    "deepspeed_no_limit": _unchecked("It has no limit.", 'Set "gradient_clipping" in the DeepSpeed configuration.'),
    "deepspeed_no_norm": _unchecked(
        "It is set to compute no norm, and so cannot clip.",
        'Set "gradient_clipping" in the DeepSpeed configuration, and leave "compute_grad_norm" on.',
    ),
}
UNCHECKED = ("deepspeed_pipeline", "deepspeed_mpu", "deepspeed_muon", "deepspeed_stage_0", "deepspeed_offload")


def unconfirmed_steps(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """An engine's norm and limit count only if its optimizers received the norm that they give."""
    if record.missing:
        return
    for call in calls:
        if call.site.function != DEEPSPEED:
            continue
        expected = torch.minimum(call.field("norm"), call.field("limit"))
        received = record.received[call.indices]
        is_off = ((received - expected).abs() > _ROUNDING * expected) & expected.isfinite()
        if is_off.any():
            index = int(call.indices[is_off][0])
            what = (
                f"In step {int(record.snapshot.field('step')[index]):,} the ranks' optimizers together got a norm of "
                f"{figure(float(record.received[index]))}, which is not what DeepSpeed's own norm and limit give. "
                "So the norms that it reports are not confirmed."
            )
            cure = "Look for code that changes the gradients inside its step, or for ranks that hold copies of them."
            yield _unseen(what, cure)._replace(about=DEEPSPEED)
            return
