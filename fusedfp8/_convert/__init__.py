"""Whole models: which layers to take, taking them, and what that changes."""
