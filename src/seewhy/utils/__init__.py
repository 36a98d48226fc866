"""Helpers that every layer may import: files, progress, concurrency and text."""
