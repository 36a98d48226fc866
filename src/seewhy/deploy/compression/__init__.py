"""The steps of `compress`: selecting images, searching and validating."""
