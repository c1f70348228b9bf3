"""Deciding once: guards, actions, lazy results, and the sites that cache them."""
