"""Running a model on images: `Predictor`, its backends, and the commands `explain` and `annotate`."""
