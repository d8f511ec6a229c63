"""What a setting's declaration can say of it, so that no other module lists settings by name."""

from enum import Flag, auto


class Trait(Flag):
    NONE = 0
    LORA = auto()  # describes the adapter, and needs use_peft
    BATCH = auto()  # a factor of the rows in a step
    EVALUATION = auto()  # decides whether a run evaluates, or on which rows
    OUTPUT_PATH = auto()  # any other path is an input
    AUTOMATIC = auto()  # left out, it is chosen for the machine
    PER_NODE = auto()  # may differ between nodes

    # `eval` takes these four kinds from the run that saved its subject.
    CHOOSES_ROWS = auto()  # unless other rows are named
    READS_ROWS = auto()  # says what a row's columns mean, and so changes its tokens
    KEPT_BY_EVAL = auto()
    LOSS = auto()  # describes the objective
    TOKENS = auto()  # changes the cache's token rows in another way than READS_ROWS

    TRAINING_ONLY = auto()  # `eval` has no use for it
    EXPORT = auto()  # `export` takes it
    GENERATION = auto()  # `generate` and eval_samples take it
    OF_A_COMMAND = auto()  # training has no use for it
    DOCTOR = auto()  # `doctor` takes it
