"""Training the backbone itself: `train --epochs`."""
