"""Predicts a run at another batch size from runs at small ones."""
