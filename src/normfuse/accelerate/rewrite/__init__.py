"""Rewrites single expressions of a forward. docs/rewriting.md explains how, and why it is safe."""
