"""Fitting a model to labeled images: the commands `train` and `calibrate`."""
