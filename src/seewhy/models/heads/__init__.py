"""The heads by name. To add one, subclass `Head` in a new file and list the class here."""

from seewhy.models.heads.base import Head
from seewhy.models.heads.linear import LinearHead

# The names are stored in model directories.
HEADS: dict[str, type[Head]] = {"linear": LinearHead}
