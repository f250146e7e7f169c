"""A rule decides from the measured norms how to clip. This folder has the rules, their combinations and their state."""

from distclip._rules.adagc import AdaGC
from distclip._rules.agc import AGC
from distclip._rules.autoclip import AutoClip
from distclip._rules.chain import Chain
from distclip._rules.groups import Groups
from distclip._rules.norm import Norm
from distclip._rules.rule import Rule
from distclip._rules.skip_spikes import SkipSpikes
from distclip._rules.text import parse_rule
from distclip._rules.value import Value
from distclip._rules.zclip import ZClip

__all__ = ["AGC", "AdaGC", "AutoClip", "Chain", "Groups", "Norm", "Rule", "SkipSpikes", "Value", "ZClip", "parse_rule"]
