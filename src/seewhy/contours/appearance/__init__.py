"""AMAT, the appearance medial axis transform of a color image (Tsogkas and Dickinson, 2017)."""
