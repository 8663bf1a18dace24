"""Engram's n-gram memory."""
