"""Whole models: converting, loading and saving them."""
