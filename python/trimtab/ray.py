"""Training on a Ray cluster, through Ray Train. It needs the extra `trimtab[ray]`."""

from trimtab.launch.ray.driver import train

__all__ = ["train"]
