"""Gathers what a lowering did into the JSON that is its report."""
