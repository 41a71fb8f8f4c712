"""Inference plans: a net as a list of instructions, with its pointwise layers folded and fused."""

from sparknorm.plan.builder import Instructions, Plan, PlanBuilder, Slot
from sparknorm.plan.pointwise import ChannelMap, Pointwise

__all__ = ["ChannelMap", "Instructions", "Plan", "PlanBuilder", "Pointwise", "Slot"]
