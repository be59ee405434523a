"""The training stages and schedules of each detector."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

from msaf_skip.errors import make_invalid_choice_error
from msaf_skip.util.cache import hash_code


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one stage. The defaults are Adam's, as in the paper.

    Attributes
    ----------
    anneal : bool
        Warm the learning rate up, then decay it to zero along a cosine.
    bfloat16 : bool
        Use bfloat16 on a CPU with AVX-512 BF16, which is about twice as fast.
    muon : bool
        Optimize the hidden matrices with Muon, which needs about half as many steps as Adam.
    plain : bool
        Sample uniformly and apply no augmentation, as in the paper.
    """

    steps: int
    batch_size: int
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    anneal: bool = False
    bfloat16: bool = False
    muon: bool = False
    plain: bool = False

    def get_learning_rate(self, step: int) -> float:
        if not self.anneal:
            return self.learning_rate
        warm_up = min(1.0, (step + 1) / (0.03 * self.steps))
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2


@dataclass(frozen=True)
class Stage:
    """One run of the training loop.

    Attributes
    ----------
    module_name : str
        The module of `training.stages` that builds the examples and computes the loss.
    tuned : str
        The submodule that is trained; by default, the whole network.
    example : str
        The name of the function from a track and a level to arrays. It returns none for a track
        without this stage's labels.
    follows : bool
        The examples depend on the earlier stages, so `example` also takes their weights file.
        Consecutive stages that agree in this are independent, and train in parallel.
    real_voice_fraction : float
        Tracks with word timings are oversampled to at least about this fraction of the examples.
    """

    module_name: str
    schedule: Schedule
    tuned: str = ""
    example: str = "build_example"
    follows: bool = False
    real_voice_fraction: float = 0.0

    @property
    def module(self) -> ModuleType:
        """The stage's module, imported on first use since it needs torch."""
        return import_module(f"msaf_skip.training.stages.{self.module_name}")


@dataclass(frozen=True)
class TrainingMethod:
    """How one detector is trained.

    Attributes
    ----------
    inputs, optional_inputs : tuple of str
        The kinds of file that each track needs, and those that are read if present.
    paper_stage : Stage or None
        Replaces `stages` with `paper_schedule=True`.
    starts_from : str or None
        The detector whose weights initialize this one.
    """

    inputs: tuple[str, ...]
    stages: tuple[Stage, ...]
    paper_stage: Stage | None = None
    starts_from: str | None = None
    optional_inputs: tuple[str, ...] = ()

    @property
    def code_hash(self) -> str:
        return hash_training_code()


def hash_training_code() -> str:
    """Hash all the code that examples and trained weights depend on."""
    return hash_code(
        "annotations", "audio", "detectors", "networks", "skips", "synthesis", "training"
    )


_PAPER = Schedule(10_000, 8, plain=True)
_MUON = Schedule(1, 1, 4e-3, weight_decay=0.15, anneal=True, bfloat16=True, muon=True)
# The CNN's batch size counts windows. Beyond eight, they are neighbors within eight excerpts.
_CNN = Stage("cnn", replace(_MUON, steps=6000, batch_size=8 * 128, learning_rate=3e-3))
_WEAK_CNN = replace(_CNN, example="build_weak_example")
# Long training fits familiar music best, and short training generalizes better.
_MEMBER_STEPS = (6000, 2500, 4000)

METHODS = {
    "skipprofile-nn": TrainingMethod(
        ("skip_profile", "reference"),
        (Stage("skipprofile", Schedule(6000, 256, 3e-3, weight_decay=0.3, anneal=True)),),
        # The paper gives this network Adam's defaults but no step count, so it takes the CNN's.
        Stage("skipprofile", _PAPER),
    ),
    "audio-nn-salami": TrainingMethod(
        ("audio", "reference"), (_CNN,), replace(_CNN, schedule=_PAPER)
    ),
    "audio-nn-skip-profiles": TrainingMethod(
        ("audio", "weak_labels"), (_WEAK_CNN,), replace(_WEAK_CNN, schedule=_PAPER)
    ),
    "audio-nn-finetune": TrainingMethod(
        ("audio", "reference"),
        # Every layer is trained, since the last alone cannot correct the weak labels' timing.
        (_CNN,),
        replace(_CNN, schedule=_PAPER, tuned="output"),
        starts_from="audio-nn-skip-profiles",
    ),
    "structure-nn": TrainingMethod(
        ("audio_or_chroma", "reference_or_beats_or_words"),
        (
            *(
                Stage(
                    "ensemble",
                    replace(_MUON, steps=steps, batch_size=6),
                    f"members.{index}",
                    real_voice_fraction=0.15,
                )
                for index, steps in enumerate(_MEMBER_STEPS)
            ),
            Stage("rhythm", replace(_MUON, steps=6000, batch_size=8, weight_decay=0.05), "rhythm"),
            Stage(
                "voice", replace(_MUON, steps=5000, batch_size=32), "voice", real_voice_fraction=0.5
            ),
            Stage(
                "form",
                replace(_MUON, steps=5000, batch_size=8),
                "form",
                follows=True,
                real_voice_fraction=0.15,
            ),
        ),
        optional_inputs=("reference", "beats", "performance", "words"),
    ),
    "structure-skip-nn": TrainingMethod(
        ("skip_profile", "reference"),
        (Stage("fusion", Schedule(5000, 16, 3e-3, weight_decay=0.05, anneal=True), "listeners"),),
        starts_from="structure-nn",
    ),
}


def find_method(algorithm: str) -> TrainingMethod:
    if algorithm not in METHODS:
        raise make_invalid_choice_error("trainable algorithm", algorithm, METHODS)
    return METHODS[algorithm]
