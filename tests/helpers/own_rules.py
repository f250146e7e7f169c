"""Rules as users write them, and what any rule does to whole tensors, worked out in NumPy."""

import math

import numpy as np
import torch

from distclip import AGC, AdaGC, AutoClip, Chain, Decision, Groups, Norm, Rule, SkipSpikes, Value, ZClip
from rule_oracles import autoclip_oracle, zclip_oracle


class Damp(Rule):
    """Every field of `Stats` and its state for each tensor change its factors."""

    needs = ("norms", "weight_norms")

    def initial_state(self):
        return {"calls": torch.zeros(())}

    def initial_tensor_state(self):
        return {"memory": 0.5}

    def decide(self, stats, state):
        load = stats.norms * stats.numels.sqrt() / (stats.total_norm + stats.weight_norms + 1)
        state["calls"] += 1
        return Decision(1 / (1 + state["memory"] + load)), state | {"memory": (state["memory"] + load) / 2}


class SkipLarge(Rule):
    """Skips if one tensor's norm is too large, which only its own stage can see."""

    needs = ("norms",)

    def __init__(self, limit):
        self.limit = limit

    def decide(self, stats, state):
        return Decision(skip=(stats.norms > self.limit).any()), state


class Times(Rule):
    """One factor for all, which may be above 1."""

    def __init__(self, factor):
        self.factor = factor

    def decide(self, stats, state):
        return Decision(self.factor), state


class CapIfNeeded(Rule):
    """It gives no factors where it has nothing to clip, so stages answer in different forms."""

    needs = ("norms",)

    def __init__(self, limit):
        self.limit = limit

    def decide(self, stats, state):
        if not (stats.norms > self.limit).any():
            return Decision(), state
        return Decision((self.limit / stats.norms).clamp(max=1)), state


def factor_to(limit, total):
    return limit / (total + 1e-6) if limit is not None and total > limit else 1.0


def norm(arrays):
    return math.sqrt(sum(float(np.square(array).sum()) for array in arrays))


class Reference:
    """Follows a rule on dicts of whole float64 arrays. `members` has the keys of each group."""

    def __init__(self, rule, members=None):
        self.rule, self.members, self.held, self.memory = rule, members, [], {}
        if isinstance(rule, Chain):
            self.inner = [Reference(inner, members) for inner in rule.rules]
        elif isinstance(rule, Groups):
            self.inner = {name: Reference(inner) for name, inner in rule.rules.items()}

    def __call__(self, values, grads):
        """The clipped gradients, or None if the step is skipped."""
        return self._apply(values, grads) if math.isfinite(norm(grads.values())) else None

    def _apply(self, values, grads):
        rule, total = self.rule, norm(grads.values())
        if isinstance(rule, Chain):
            for inner in self.inner:
                grads = None if grads is None else inner._apply(values, grads)
            return grads
        if isinstance(rule, Groups):
            named = [key for name in self.inner if name != "rest" for key in self.members[name]]
            keys = self.members | {"rest": [key for key in grads if key not in named]}
            parts = [
                inner._apply(values, {key: grads[key] for key in keys[name]}) for name, inner in self.inner.items()
            ]
            return None if None in parts else grads | {key: grad for part in parts for key, grad in part.items()}
        if isinstance(rule, SkipSpikes):
            self.threshold = math.inf if rule.above is None else rule.above
            if rule.sigmas is not None and len(self.held) >= rule.window // 2:
                mean = np.mean(self.held)
                self.threshold = min(self.threshold, mean + rule.sigmas * max(np.std(self.held, ddof=1), mean / 100))
            self.held = [*self.held, min(total, self.threshold)][-rule.window :] if total else self.held
            return None if total > self.threshold else grads
        if isinstance(rule, SkipLarge):
            return None if any(norm([grad]) > rule.limit for grad in grads.values()) else grads
        self.held = [*self.held, total] if total else self.held
        if isinstance(rule, (AutoClip, ZClip)):
            settings = vars(rule)
            limits = (autoclip_oracle if isinstance(rule, AutoClip) else zclip_oracle)(self.held, **settings)
            factor = factor_to([None, *limits][-1], total)
            return {key: grad * factor for key, grad in grads.items()}
        return {key: self._one(key, values[key], grad, total) for key, grad in grads.items()}

    def _one(self, key, value, grad, total):
        rule = self.rule
        if isinstance(rule, Norm):
            return grad * factor_to(rule.max_norm, total)
        if isinstance(rule, Times):
            return grad * rule.factor
        if isinstance(rule, CapIfNeeded):
            return grad / max(1, norm([grad]) / rule.limit)
        if isinstance(rule, AdaGC):
            return self._adagc(key, grad, total) if norm([grad]) else grad
        if isinstance(rule, Value):
            return np.clip(grad, -rule.clip_value, rule.clip_value)
        if isinstance(rule, AGC):
            axes = tuple(range(1, grad.ndim)) if rule.unitwise and grad.ndim > 1 else None
            ours, weights = (np.sqrt(np.square(array).sum(axes, keepdims=True)) for array in (grad, value))
            return grad / np.maximum(1, ours / (np.maximum(weights, rule.pmin) * rule.clip))
        assert isinstance(rule, Damp)
        load, memory = norm([grad]) * grad.size**0.5 / (total + norm([value]) + 1), self.memory.get(key, 0.5)
        self.memory[key] = (memory + load) / 2
        return grad / (1 + memory + load)

    def _adagc(self, key, grad, total):
        rule, gamma = self.rule, self.memory.get(key)
        if gamma is None or len(self.held) <= rule.warmup_steps:
            grad = grad * factor_to(rule.max_norm, total)
            self.memory[key] = min(gamma or math.inf, norm([grad]))
        else:
            grad = grad * min(1, rule.ratio * gamma / norm([grad]))
            self.memory[key] = rule.decay * gamma + (1 - rule.decay) * norm([grad])
        return grad
