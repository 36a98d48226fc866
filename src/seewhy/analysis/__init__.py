"""The commands `contours` and `amat`: they read files, call `seewhy.contours` and write the results."""
