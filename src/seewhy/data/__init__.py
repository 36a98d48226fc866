"""Image files, class directories and CSV annotations. Nothing here imports PyTorch."""
