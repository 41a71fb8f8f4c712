"""Inference plans: a net as a flat list of steps, with its pointwise layers folded and fused."""

from sparknorm.plan.builder import Plan, PlanBuilder, Slot
from sparknorm.plan.pointwise import Pointwise, Stage

__all__ = ["Plan", "PlanBuilder", "Pointwise", "Slot", "Stage"]
