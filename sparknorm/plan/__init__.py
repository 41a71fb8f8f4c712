"""Inference plans: a net as a list of instructions, with its pointwise layers folded and fused."""

from sparknorm.plan.builder import Instructions, Plan, PlanBuilder, Slot
from sparknorm.plan.fused import Addition, FusedConvolution
from sparknorm.plan.pointwise import ChannelMap, Pointwise

__all__ = [
    "Addition",
    "ChannelMap",
    "FusedConvolution",
    "Instructions",
    "Plan",
    "PlanBuilder",
    "Pointwise",
    "Slot",
]
