"""Preparing a model for deployment: the commands `compress` and `export`."""
