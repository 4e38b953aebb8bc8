"""OLD: use Plan.bar."""

from .answer import Plan

plan_bar = Plan.bar
Plan.room_bytes = property(lambda self: self.available_bytes)
