"""Adapters for training frameworks, none of which is a dependency."""
