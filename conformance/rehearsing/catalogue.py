"""The checks of `rehearse`, and what it finds."""

from dataclasses import dataclass, replace

from spec import Level

_A_RESTART = "a restart that goes on from a checkpoint"


@dataclass(frozen=True)
class Check:
    """One thing that has to hold, with the words that a report says about it."""

    id: str
    holds: str
    harm: str
    fix: str
    level: Level = Level.MUST
    needs: str = _A_RESTART


@dataclass(frozen=True)
class Finding:
    """One thing that an experiment has shown. Without a `text`, the check held."""

    check: Check
    text: str = ""
    is_note: bool = False
    cause: str = ""
    """Of a check's findings with one cause, only the first is shown."""

    def opened_with(self, opening: str) -> "Finding":
        """Return the finding with these words before its text, if it has one."""
        if not self.text:
            return self
        return replace(self, text=f"{opening} {self.text}")


RESTART = Check(
    "resume/restart",
    "A restarted job runs, and goes on from its checkpoint.",
    "A pre-emption costs all the work so far, or the job.",
    "Load the checkpoint when there is one. If the job needs an argument for that, give it with `--resume`.",
    needs="a checkpoint from before the end of training",
)
LATEST = Check(
    "resume/latest",
    "The checkpoint that a restart takes for the latest is the latest.",
    "A pre-emption costs more work than that since the last save.",
    "Write the latest state at every save, whatever the score, and sort checkpoints by number and not by name.",
)
WEIGHTS = Check(
    "resume/weights",
    "The weights of each model that the loop keeps come back.",
    "Training goes on with other weights than it had reached.",
    "Save and load each model, also a moving average or a target network. Load strictly, after the model is complete.",
)
BUFFERS = Check(
    "resume/buffers",
    "Buffers come back, such as batch statistics.",
    "The model computes something else than before the restart.",
    "Save the whole `state_dict()`, and keep such buffers persistent.",
)
OPTIMIZER = Check(
    "resume/optimizer",
    "Each optimizer's state comes back.",
    "The first updates after a restart have the wrong size and direction.",
    "Save and load each optimizer's `state_dict()`, with its parameters in the same order.",
    needs="an optimizer with a state, and a restart that goes on from a checkpoint",
)
SCHEDULE = Check(
    "resume/schedule",
    "Learning rates and the optimizer's other settings go on as without the restart.",
    "The rest of the run follows another schedule.",
    "Save the scheduler after it has stepped. On a restart, make it first, and then load it and the optimizer.",
)
SCALER = Check(
    "resume/scaler",
    "The gradient scaler comes back.",
    "Updates are skipped, or gradients underflow, until the scale has been found again.",
    "Save and load the scaler's `state_dict()`.",
    needs="a `GradScaler`, and a restart that goes on from a checkpoint",
)
TRAINABILITY = Check(
    "resume/trainability",
    "The same parameters are frozen after a restart.",
    "A part that should learn stands still, or the reverse.",
    "Work out what is frozen from the position, also on a restart, and not only when that position is reached.",
)
MODES = Check(
    "resume/modes",
    "The same layers are in eval mode after a restart.",
    "Dropout and batch statistics behave otherwise than before.",
    "Set each part's mode after loading, as the uninterrupted run has it by then.",
)
DATA = Check(
    "resume/data",
    "No sample is repeated or skipped for a restart.",
    "Each pre-emption changes what the model is trained on.",
    "Save the position in the data with the epoch's order, and go on from there. Or save only at the end of an epoch.",
)
PROGRESS = Check(
    "resume/progress",
    "No step or epoch is repeated or skipped for a restart.",
    "The job trains for longer or shorter than it was meant to.",
    "Save the number of the next step or epoch, and begin the loop there.",
)
HIDDEN_STATE = Check(
    "resume/hidden_state",
    "Equal weights, batches and random states give equal results after a restart.",
    "Something that training depends on starts over with each restart.",
    "Put it in the checkpoint: as a buffer, through `get_extra_state`, or as an entry of its own.",
    needs="a resumed update with the weights and the batch of the uninterrupted run",
)
BEST = Check(
    "resume/best",
    "A restarted job does not write over its best checkpoint where the uninterrupted run keeps it.",
    "The best model is replaced by a worse one.",
    "Save and load the best score so far.",
    needs='a checkpoint with "best" in its name, and a restart that takes the same course',
)
RANDOM_STATE = Check(
    "resume/random_state",
    "The random generators that training draws from come back.",
    "A resumed run is another run. If it is seeded, it draws the same numbers again after each restart.",
    "Save and load each generator's state, on each rank.",
    Level.SHOULD,
)
GRADIENTS = Check(
    "resume/gradients",
    "The gradients of an open accumulation window are not lost.",
    "The batches of that window are never learned from.",
    "Save only right after an update, or save the gradients too.",
    Level.SHOULD,
    "a save between a backward pass and its update",
)
AFTER_SAVE = Check(
    "resume/after_save",
    "What a job does between a save and the next batch is not lost.",
    "A moving average or a buffer misses one update for each restart.",
    "Save after that work.",
    Level.SHOULD,
)
EVALUATIONS = Check(
    "resume/evaluations",
    "A restart evaluates wherever the uninterrupted run does.",
    "Those weights are never scored, so they cannot become the best model, and an early stop does not count them.",
    "Save after evaluating, and count the steps between evaluations from the start of the job.",
    Level.SHOULD,
    "an evaluation after the save from which a restart goes on",
)
LOGS = Check(
    "resume/logs",
    "A restart logs what the uninterrupted run logs, at the same steps.",
    "Curves run over their earlier part, or have gaps and jumps that training did not have.",
    "Keep the logger's step, and the sums behind each mean, in the checkpoint.",
    Level.SHOULD,
    "values that go to a trainer's logger, to Accelerate's `log` or to TensorBoard, after a restart",
)
FINISHED = Check(
    "resume/finished",
    "A finished job that is started again trains no further.",
    "A job that is pre-empted as it ends, or is requeued, changes its final model.",
    "Test whether training is over before the first batch, and keep an early stop in the checkpoint.",
    Level.SHOULD,
    "a job that ends within `--updates`, and saves its last update",
)
SIGTERM = Check(
    "resume/sigterm",
    "A job that handles SIGTERM stops, and does not report success with its work unsaved.",
    "A scheduler kills the job in the end, or takes it for finished and does not start it again.",
    "On SIGTERM, finish the update, save, and exit with status 143.",
    Level.SHOULD,
    "a job with a handler for SIGTERM, since any other ends as it does when it is killed",
)
SAME_RUN = Check(
    "repeat/same_run",
    "The same command gives the same run.",
    "A result cannot be reproduced, and the effect of a change cannot be told from chance.",
    "Seed each generator before it is first used, sort what comes out of a set, and use deterministic kernels.",
    Level.SHOULD,
    "an update",
)
LABELS = Check(
    "repeat/labels",
    "A sample has the same label in every process.",
    "A restarted job, another rank and the program that uses the model each mean something else by a number.",
    "Number classes and words in a sorted order, never in that of a set or by `hash`, or save the table.",
    needs="labelled samples that two runs have both trained on",
)
EVALUATION = Check(
    "model/evaluation_repeats",
    "Dropout is off in eval mode.",
    "Every score and prediction is noisy, and worse than the model is.",
    "Pass `training=self.training`, or make the dropout a layer of the model in `__init__`.",
    needs="a module that can be copied and called again",
)
NOISE = Check(
    "model/evaluation_noise",
    "No other noise changes the output in eval mode.",
    "Scores and predictions differ from call to call.",
    "Draw the noise only `if self.training`, unless the model is meant to sample.",
    Level.SHOULD,
    "a module that can be copied and called again",
)
SAMPLES_APART = Check(
    "model/samples_apart",
    "In eval mode, a sample's output does not depend on the others in its batch.",
    "Predictions change with the batch's size and order, and the model can learn from its neighbours.",
    "Check `batch_first`, each `dim=`, and each `view` or `reshape` that should be a `permute`.",
    needs="a module that can be copied, and a batch of different samples along a known dimension",
)
CAUSAL = Check(
    "model/causal",
    "A model that predicts the next token does not see later ones.",
    "The loss looks excellent, and the model cannot generate.",
    "Mask later positions in each attention, pad convolutions on the left, and normalize each position by itself.",
    needs="a module whose targets are its inputs, one position on",
)

CHECKS = {check.id: check for check in list(globals().values()) if isinstance(check, Check)}
