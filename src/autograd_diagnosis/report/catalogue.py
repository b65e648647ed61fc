"""The symptoms and the causes of findings, and the lessons on each."""

from enum import Enum


class Symptom(str, Enum):
    SECOND_BACKWARD = "second-backward"
    INPLACE = "inplace"
    LEAF_INPLACE = "leaf-inplace"
    VIEW_INPLACE = "view-inplace"
    NO_GRAD_FN = "no-grad-fn"
    LEGACY_FUNCTION = "legacy-function"
    WRONG_GRADIENTS = "wrong-gradients"
    INFERENCE_TENSOR = "inference-tensor"
    UNUSED_INPUT = "unused-input"
    VECTOR_LOSS = "vector-loss"
    GRAD_IS_NONE = "grad-is-none"
    LEAF_REQUIRED = "leaf-required"
    NO_PARAMETERS = "no-parameters"
    DEEPCOPY = "deepcopy"
    NUMPY = "numpy"
    CHECKPOINT_MISMATCH = "checkpoint-mismatch"
    DDP_UNUSED = "ddp-unused"
    DDP_READY_TWICE = "ddp-ready-twice"
    MEMORY_GROWTH = "memory-growth"
    NON_FINITE = "non-finite"
    SILENT = "silent"


# The symptoms that are not errors.
QUIET = (Symptom.MEMORY_GROWTH, Symptom.NON_FINITE, Symptom.SILENT)


class Cause(str, Enum):
    CARRIED_STATE = "carried-state"
    COMPUTED_ONCE = "computed-once"
    ACCUMULATED_LOSS = "accumulated-loss"
    SHARED_GRAPH = "shared-graph"
    LEFTOVER = "leftover"
    INPLACE_OP = "inplace-op"
    EARLY_STEP = "early-step"
    CUSTOM_FUNCTION = "custom-function"
    CUT_GRAPH = "cut-graph"
    NAN_IN_FORWARD = "nan-in-forward"
    NAN_IN_BACKWARD = "nan-in-backward"
    NAN_IN_UPDATE = "nan-in-update"
    NAN_IN_DATA = "nan-in-data"
    NOT_OPTIMIZED = "not-optimized"
    MISSING_ZERO_GRAD = "missing-zero-grad"
    WIPED_GRADIENT = "wiped-gradient"
    MISSING_STEP = "missing-step"
    SCALED_CLIPPING = "scaled-clipping"
    MISPLACED_CLIPPING = "misplaced-clipping"
    FOREIGN_GRADIENT = "foreign-gradient"
    INFERENCE_MODE = "inference-mode"
    WRONG_TENSOR = "wrong-tensor"
    NON_LEAF = "non-leaf"
    NOT_DETACHED = "not-detached"
    CHANGED_RECOMPUTATION = "changed-recomputation"
    UNUSED_PARAMETER = "unused-parameter"
    REUSED_PARAMETER = "reused-parameter"


class Label(str, Enum):
    """What happened at a line that a report lists."""

    COMPUTED = "computed"
    SAVED = "saved"
    FREED = "freed"
    OVERWRITTEN = "overwritten"
    FIRST_USE = "first used"
    USED = "used"
    USED_AGAIN = "used again"
    ALSO_KEPT = "also kept"
    SHARED = "shared"
    CALLED = "called"
    READ = "read"
    RAISED = "raised"
    LOSS = "loss"
    BACKWARD = "backward"
    OWN_LOSS = "own loss"
    UNSCALED = "unscaled"
    UPDATE = "update"
    OPTIMIZER = "optimizer"
    MODE_SET = "mode set"
    IN_PACKAGE = "in package"


SILENT_LESSON, BIG_LESSON = "08_silent_faults", "13_bigger_models"
_CAUSES_BY_LESSONS = {
    "01_what_backward_needs": [Cause.NON_LEAF],
    "01_what_backward_needs, 05_yolov3_amp": [Cause.INPLACE_OP],
    "02_hourglass, 03_munkres_gru": [Cause.CARRIED_STATE],
    "04_yolo_tiny": [Cause.CUSTOM_FUNCTION],
    "06_region_proposals": [Cause.COMPUTED_ONCE, Cause.LEFTOVER],
    "07_two_losses": [Cause.SHARED_GRAPH, Cause.EARLY_STEP, Cause.FOREIGN_GRADIENT],
    SILENT_LESSON: [Cause.ACCUMULATED_LOSS, Cause.CUT_GRAPH],
    "09_your_own_code": [Cause.INFERENCE_MODE, Cause.WRONG_TENSOR, Cause.NOT_DETACHED],
    "11_nan_gradients": [cause for cause in Cause if "nan" in cause or "clipping" in cause],
    "12_weights_that_never_move": [
        Cause.NOT_OPTIMIZED,
        Cause.MISSING_ZERO_GRAD,
        Cause.WIPED_GRADIENT,
        Cause.MISSING_STEP,
    ],
    BIG_LESSON: [Cause.CHANGED_RECOMPUTATION, Cause.UNUSED_PARAMETER, Cause.REUSED_PARAMETER],
}
LESSONS = {cause: lessons for lessons, causes in _CAUSES_BY_LESSONS.items() for cause in causes}
