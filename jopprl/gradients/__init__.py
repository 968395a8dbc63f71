"""Derivatives of the regret, and tuning by them."""
