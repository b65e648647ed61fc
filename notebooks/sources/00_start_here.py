# %% [markdown]
# # Autograd Clinic
#
# Autograd is the part of PyTorch that computes gradients. Here you learn why `backward()` fails, how
# to find the cause in the computation graph, and how to choose the right fix. You only need to know
# how to write a training loop.
#
# Click the next cell and press **Shift+Enter**. It checks your set-up, and shows what you have
# solved so far. If you are new, open [lesson 1](01_what_backward_needs.ipynb) next.

# %% tags=["nbval-ignore-output"]
from autograd_clinic.checkup import summary
from autograd_clinic.teaching import set_up, show_progress

set_up()
print(summary())
show_progress()

# %% [markdown]
# ## The course: lessons 1 to 6
#
# Take these in order. We build real networks and break them, so some cells are meant to
# fail. The times are estimates. They include the exercises, up to "More practice".
#
# | Lesson | Minutes | The error that you meet |
# |:--|--:|:--|
# | [1. What backward needs](01_what_backward_needs.ipynb) | 46 | both of the common errors, in a few lines each |
# | [2. The hourglass that remembered](02_hourglass.ipynb) | 57 | "Trying to backward through the graph a second time" |
# | [3. A GRU that runs out of memory](03_munkres_gru.ipynb) | 58 | the same error, and two fixes to choose from |
# | [4. YOLO-Tiny and the hand-written backward](04_yolo_tiny.ipynb) | 59 | "Legacy autograd function with non-static forward method" |
# | [5. YOLOv3 and the suspicious ReLU](05_yolov3_amp.ipynb) | 60 | "modified by an inplace operation" |
# | [6. Region proposals: find the fault yourself](06_region_proposals.ipynb) | 58 | "a second time" again, and you find the cause alone |
#
# New to object detection? Read the [appendix](appendix_boxes_and_anchors.ipynb) (13 minutes) before
# lesson 4. To see what you gain, take the [entry test](entry_test.ipynb) before you start and the
# [exit test](exit_test.ipynb) after your last lesson: 10 minutes each.
#
# ## More, for when you need it
#
# | Lesson | Minutes | Open it when |
# |:--|--:|:--|
# | [7. Two losses, one graph](07_two_losses.ipynb) | 81 | you get either error, and have two losses, as in a GAN |
# | [8. Silent faults](08_silent_faults.ipynb) | 83 | PyTorch says "does not require grad", or memory grows with no error |
# | [9. Your own code](09_your_own_code.ipynb) | 85 | the error is in a program of yours |
# | [10. Build an autograd](10_build_an_autograd.ipynb) | 99 | you want to see how it works inside, any time after lesson 1 |
# | [11. A finite loss with a NaN gradient](11_nan_gradients.ipynb) | 78 | the loss or a gradient turns NaN |
# | [12. Weights that never move](12_weights_that_never_move.ipynb) | 78 | a layer never learns, and there is no error |
# | [13. Bigger models: checkpointing, compile and DDP](13_bigger_models.ipynb) | 73 | your model outgrows its memory or its device |
# | [14. A real job](14_a_real_job.ipynb) | 90 | you have done lessons 1 to 6, and want a whole program with several faults |
#
# ## Stopping and coming back
#
# Save with **Ctrl+S** (on a Mac, **Cmd+S**). A saved lesson keeps your answers and its outputs, but
# not its variables. So after a restart, a cell in the middle gives a `NameError`. Click that cell,
# choose **Run > Run All Above Selected Cell**, and carry on when those cells have finished. An
# unfinished exercise doesn't stop them.
#
# In VS Code, the command is *Execute Above Cells*. If your editor stops at an exercise, or at a cell
# that is meant to fail, go on from the cell after it.
#
# Each `check` adds a line to `progress.jsonl`, in this folder: the time, the exercise, whether it
# passed, a short form of a wrong answer, and a checksum of your cell. The course sends it nowhere.
# On a shared server, your instructor can read it. Delete the file to start afresh.
