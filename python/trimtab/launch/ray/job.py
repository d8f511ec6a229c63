"""What the driver hands to Ray's workers."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    arguments: tuple[str, ...]  # of `trimtab train`
    working_folder: Path
    output_dir: Path
    names_checkpoint: bool
    nodes: int
    local_ranks: int
    cpus_per_rank: int
    gpus: int  # of a node

    def command(self, attempt: int, has_loaded: bool) -> list[str]:
        """A checkpoint that the user named holds until the job has got past it."""
        words = ["train", *self.arguments, f"--output_dir={self.output_dir}"]
        words.append(f"--device={'cuda' if self.gpus else 'cpu'}")
        moved_on = has_loaded and any(self.output_dir.glob("checkpoint-*"))
        if attempt > 1 and (moved_on or not self.names_checkpoint):
            words.append("--resume_from_checkpoint=true")
        return words
