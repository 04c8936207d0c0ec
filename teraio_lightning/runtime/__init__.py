"""Runs operators under the budget, records steps, and carries out plans."""
