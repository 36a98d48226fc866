"""Defaults and choices that the command line and the Python API share. Importing them loads no library."""

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
REJECT_RATE = 0.05
FAITHFULNESS_SAMPLE_SIZE = 20
LATENCY_BATCH_SIZES = (1, 8)
SAMPLERS = ("uniform", "curriculum", "spl", "spld", "spl-advise")
AUGMENTATIONS = ("none", "light", "strong")
KEEP_CHOICES = ("best", "last")


def choose_batch_size(device_type: str, pixel_count: int, *, cpu_batch_size: int = 4) -> int:
    """Return the batch size for images of `pixel_count` pixels; `cpu_batch_size` applies at 224 x 224.

    A CPU is fastest while the activations of a batch fit into its cache. An accelerator needs larger batches.
    """
    return min(max((cpu_batch_size if device_type == "cpu" else 64) * 224 * 224 // pixel_count, 1), 256)
