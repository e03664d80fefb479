"""Peer implementations, each in its fastest configuration. Their libraries are imported lazily."""
