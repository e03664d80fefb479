"""Policies that are optimal for a risk objective, by dynamic programming over state and budget.

The budget b is what the rest of the episode has yet to earn: b ← (b - r)/γ after each reward.
"""
