"""Draws negatives for links, and leaves the links out of their batch."""
