# %% [markdown]
# # 14. A real job
#
# So far each program was short, and had one fault. At work you get a few hundred lines from someone
# who has left, with real data, a `DataLoader`, a device, and several faults at once. In this lesson
# you take over such a program, and get it to train.
#
# You need lessons 1 to 6. Lessons [8](08_silent_faults.ipynb), [11](11_nan_gradients.ipynb) and
# [12](12_weights_that_never_move.ipynb) help. Allow 90 minutes.

# %%
import psutil
import torch

from autograd_clinic import diagnose
from autograd_clinic.datasets.bccd import bccd_folder, is_bccd
from autograd_clinic.teaching import Progress, browse, check, set_up, show, table
from autograd_clinic.teaching.job.scripts import EXERCISES, mended_copy, own_script
from autograd_clinic.teaching.job.scripts import release_memory, run_script
from autograd_clinic.teaching.job.scripts import run_a_few_updates
from autograd_clinic.teaching.job.verdicts import script_after
from autograd_clinic.teaching.plots import cells as plots

set_up()
script = own_script()

# %% [markdown]
# ## The job
#
# A lab counts red cells, white cells and platelets in photographs of blood. It wants a detector
# whose [mean average precision](appendix_boxes_and_anchors.ipynb#mAP) (mAP) is **at least 0.80** on
# photographs that it has never seen.
#
# The data is [BCCD](https://github.com/Shenggan/BCCD_Dataset): 292 photographs to train on, and 72 to
# test on. Its photographs and labels come from cosmicad and akshaylamba, and shenggan publishes them
# under the MIT licence. The next cell downloads them, about 8 MB, the first time only.

# %% tags=["nbval-ignore-output"]
FOLDER = bccd_folder()
IS_BCCD = is_bccd(FOLDER)
DATA = "BCCD" if IS_BCCD else "other data, not BCCD"
print(f"The pictures and scores below are those of {DATA}.")

# %% tags=["photographs"]
names = plots.held_out_names(FOLDER)
browse(
    len(names),
    lambda i: plots.plot_photo(FOLDER, names[i]),
    alt="A blood smear, with a box around each labelled cell.",
)

# %% [markdown]
# Real labels are not perfect. Browse a few, and you will find red cells that have no box.
#
# ### Read the script (10 minutes)
#
# The program is [train_cells.py](train_cells.py), beside this notebook. Open it in the editor, and
# keep it next to the lesson. Read it once from top to bottom, to learn where things are. Don't hunt
# for faults yet.
#
# | Part | What it does |
# |:--|:--|
# | `Cells` | A `Dataset`. It reads each JPEG and its XML file of boxes, flips both at random, and makes the targets for three grids. |
# | `Conv` to `Detector` | A small YOLOv3, as in lesson 5. |
# | `grid_loss` | The loss on one grid. |
# | `validate` | Finds the cells in the test photographs, and scores them. |
# | the last block | The loop. It adds up the gradients of two batches, clips them, and updates the weights. |
#
# The script takes a GPU if there is one, and says what it chose. On CUDA it runs in float16, with a
# `GradScaler`. To stay on the CPU, which is fast enough, add `--device cpu`.
#
# To keep this lesson short, the script scores itself on the test photographs. At work you would tune
# on a validation set, and use the test set once.
#
# The script has **five faults**, and the first two hide the rest. For each one:
#
# 1. Run the script, and find the cause.
# 2. Edit the script, and **save it**. Keep its layers, its options and its global names.
# 3. Run the check. It trains your script for a few steps on pictures of its own, and says how many
#    faults are left.
#
# The script is yours: an update of the course never discards your edits. For a fresh copy, rename it
# and run this lesson's first cell again.
#
# ## Exercise 1: get it to run (10 minutes)
#
# `%run` runs a script in this kernel. So after an error its variables are still here, and you can
# look at `seen`, `loss` or `model` in a new cell.

# %% tags=["raises-exception"]
# %run train_cells.py --epochs 1

# %% tags=["script-check"]
check("14.1")

# %% [markdown] tags=["hint"]
# `seen` counts the batches that went through. Did the first backward pass fail, or the second? Then
# ask the question that goes with this message in [the method](09_your_own_code.ipynb#The-method).

# %% [markdown] tags=["hint"]
# Something keeps a tensor from the batch before. [Lesson 2's search](02_hourglass.ipynb#Find-the-holder)
# looks through every module of `model` for tensors that have a `grad_fn`.

# %% [markdown] tags=["hint"]
# A **forward hook** is a function that PyTorch calls after each forward pass of a module. What do
# this network's hooks add to, and which line empties that?

# %% [markdown] tags=["solution"]
# ```diff
#      def forward(self, images):
# +        self.maps.clear()
#          x, out = self.heads[0](self.backbone(images))
# ```
# The hooks add two feature maps to `self.maps` at every batch, and `forward` always reads the first
# two. It is lesson 2's list, filled from another place. Reading from the list's end would stop the
# error too, but the list would still grow. And detaching the maps would cut two gradient paths.

# %% [markdown]
# ## Exercise 2: read the log (15 minutes)
#
# From here on, `script_after` gives each cell your script if it has passed the exercises so far. If
# it hasn't, you get the lesson's own copy, so that you can still see what comes next.

# %%
script = script_after("14.1")
# %run "{script}" --epochs 1

# %% [markdown]
# There is no error now, and no training either. Find the first batch whose loss is not finite, and
# work backwards from there. (On CUDA the scaler skips such an update, so the weights survive, and
# only the log shows the fault.)

# %% tags=["script-check"]
check("14.2")

# %% [markdown] tags=["hint"]
# Stop at the first bad batch: put `assert loss.isfinite()` in the loop, after the loss. When it
# fails, is the network's output already bad? Try `outputs[2].isfinite().all()`, and the other grids.

# %% [markdown] tags=["hint"]
# A loss has two inputs. Which of the six numbers of a target is not finite, and which operation in
# `Cells` makes that number?

# %% [markdown] tags=["hint"]
# For which input is a logarithm infinite? Search `train.objects` for boxes that would give it. Then
# mend the code that reads the boxes, and not the files: the lab sends new ones every week.

# %% [markdown] tags=["solution"]
# ```diff
#                  x1, y1, x2, y2 = [float(cell.findtext(f"bndbox/{k}")) for k in CORNERS]
# +                if x2 <= x1 or y2 <= y1:
# +                    continue
#                  boxes.append([x1, y1, x2, y2])
# ```
# Two of BCCD's 4,888 boxes are a single point, and the target holds the logarithm of a box's size.
# So the loss is infinite, and one update turns the weights into NaN. Clipping can't help, since it
# only multiplies the gradient by a number. An epsilon inside the logarithm also keeps the loss
# finite, but goes on teaching the network a cell of no size.

# %% [markdown]
# ## Exercise 3: ask the weights (10 minutes)
#
# Now the script runs, and its loss is a number. PyTorch will say nothing about the last three faults,
# so we have to measure. First: does every weight learn? `diagnose()` keeps a table of what the
# gradients did in each module.

# %% tags=["nbval-ignore-output"]
script = script_after("14.2")
with diagnose() as run:
    run_a_few_updates(script, 12)

run.gradients

# %% [markdown]
# Which weights get no gradient, and what do they have in common? (Leave `run.findings` for later: it
# gives the next exercise away.)

# %% tags=["test"]
assert "no gradient" in str(run.gradients), "The table should show the third fault."

# %% tags=["script-check"]
check("14.3")

# %% [markdown] tags=["hint"]
# In plain PyTorch: in the script, just before `scaler.step`, print the names in
# `model.named_parameters()` whose `.grad` is `None`.

# %% [markdown] tags=["hint"]
# A weight whose `.grad` stays `None` is not in the graph. Either its gradient path is cut, or the
# forward pass never uses it. The layers around it do learn, so which is it?

# %% [markdown] tags=["solution"]
# ```diff
#      def forward(self, x):
# -        return self.act(self.conv(x))
# +        return self.act(self.norm(self.conv(x)))
# ```
# Every block makes a BatchNorm, and none calls it, as in
# [the hourglass asker's program](02_hourglass.ipynb#What-else-was-wrong). `print(model)` lists the
# layers that were made, and not those that run.

# %% [markdown]
# ## Exercise 4: watch the memory (10 minutes)
#
# Each epoch does the same work. So the `RAM` column, which is this kernel's memory, should stay level,
# give or take a megabyte or two. Memory that leaks goes up in uneven steps, and never comes back.

# %%
script = script_after("14.3")
# %run "{script}" --epochs 4

# %% [markdown]
# That looks harmless here, but a real job can be a thousand times as long. It would end with the system killing the kernel, and no traceback. What does the script keep
# from one batch to the next? Its variables are here to look at.

# %% tags=["script-check"]
check("14.4")

# %% [markdown] tags=["hint"]
# A tensor that has a `grad_fn` keeps its whole graph alive. This lists the candidates:
#
# ```python
# [name for name, v in globals().items() if torch.is_tensor(v) and v.grad_fn]
# ```

# %% [markdown] tags=["hint"]
# `loss` is made anew for each batch, so its old graph goes. Which variable is computed from its own
# earlier value? Copy `nodes_behind` from [lesson 2](02_hourglass.ipynb#Look), and count its nodes.

# %% [markdown] tags=["solution"]
# ```diff
# -            smoothed += (loss - smoothed) / min(seen, 50)
# +            smoothed += (loss.item() - smoothed) / min(seen, 50)
# ```
# The running average for the log is a tensor, computed from every loss so far. Backward has freed
# their saved tensors, but all their nodes stay. In lesson 3 such a line was innocent, because it
# stood under `no_grad`.

# %% [markdown]
# ## Exercise 5: raise the score (15 minutes)
#
# Every weight learns, the memory is level, and the loss falls. Now look at the score.

# %%
script = script_after("14.4")
# %run "{script}" --epochs 2

# %% [markdown]
# Are two epochs just too few? We could wait for a hundred, but autograd can tell us sooner. It gives
# the gradient of any output with respect to any input, the image included. Where that gradient is
# large, a pixel has a say in that output.

# %% [markdown] tags=["predict"]
# **Predict.** Take the objectness that one cell of the finest grid predicts. In a *correct* detector,
# where is its gradient with respect to the image largest?
#
# - [x] In and around that grid cell. :: A convolution reads the neighbours of each position. Depth
#   widens that neighbourhood, and doesn't move it.
# - [ ] Evenly all over the image. :: That would take a layer that mixes all positions alike, such as
#   a global average. This network has none.
# - [ ] Nowhere, since an image has no gradient. :: It has one as soon as we set `requires_grad`.

# %%
torch.manual_seed(0)
noise = torch.randn(8, 3, 96, 96, device=device, requires_grad=True)
gradients = {}
for row, column in [(4, 4), (12, 18), (19, 7)]:
    objectness = model(noise)[2][:, 0, row, column, 0]
    (gradient,) = torch.autograd.grad(objectness.sum(), noise)
    gradients[row, column] = gradient.abs().mean(dim=0)

show(
    plots.plot_influence(gradients, grid=24),
    alt="For three grid cells, the cell and the pixels on which its prediction depends.",
)

# %% [markdown]
# Does each grid cell look at its own part of the image? When you have found the cause, run both cells
# again, and compare.

# %% tags=["script-check"]
check("14.5")

# %% [markdown] tags=["hint"]
# The loss compares `output[n, anchor, row, column]` with the target for that row and column. Is that
# where the convolution put its prediction for that place? Write down the shape of every tensor in
# `Head.forward`, with a name for each dimension.

# %% [markdown] tags=["hint"]
# Compare `torch.arange(6).view(2, 3).reshape(3, 2)` with `torch.arange(6).view(2, 3).permute(1, 0)`.
# Which of them swaps two dimensions?

# %% [markdown] tags=["solution"]
# ```diff
#          n, _, rows, columns = out.shape
# -        return x, out.reshape(n, 3, rows, columns, 8)
# +        return x, out.reshape(n, 3, 8, rows, columns).permute(0, 1, 3, 4, 2)
# ```
# `reshape` keeps the numbers in their order, and only regroups them. The convolution gives channels
# first, so each "cell" got eight numbers of one channel, from eight other places. The
# [asker of lesson 6](06_region_proposals.ipynb#What-else-was-wrong) had the same fault. Every gradient
# was the right one for this program, so no check of gradients could have found it.

# %% [markdown]
# ## The whole run
#
# Twelve epochs take about half a minute on one CPU core.

# %%
script = script_after("14.5")
# %run "{script}"

# %% tags=["claim"]
if IS_BCCD:
    assert score >= 0.8, "The target is 0.80. Compare your edits with the solutions."

# %% [markdown]
# Here is what it finds in the test photographs. Some of its "mistakes" are cells that nobody labelled.

# %% tags=["photographs"]
detections, mended_score = found, score
browse(
    len(names),
    lambda i: plots.plot_photo(FOLDER, names[i], detections[i]),
    alt="A test photograph with its labelled cells, and with the cells that were found.",
)

# %% [markdown]
# ## What the silent faults cost
#
# We put each of them back into the lesson's mended copy, one at a time, and train again. We note the
# memory after each update.


# %%
def train_with_fault(number, epochs, progress):
    copy = mended_copy([other for other in EXERCISES if other != number])
    megabytes = []

    def note_memory():
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
        progress.tick()

    release_memory()
    job = run_script(copy, "--epochs", epochs, after_update=note_memory)
    after_first_epoch = megabytes[len(megabytes) // epochs]
    return job["score"], (megabytes[-1] - after_first_epoch) / (epochs - 1)


# %% [markdown]
# The run that leaks gets only four epochs, so that it fits in a small machine. Its gradients are the
# mended script's, so its score would be too.

# %% tags=["nbval-ignore-output"]
trials, rows = [("14.3", 12), ("14.4", 4), ("14.5", 12)], []
progress = Progress(len(trials), "Training with one fault")
for trial in progress:
    number, epochs = trials[trial]
    result, growth = train_with_fault(number, epochs, progress)
    result = result if epochs == 12 else "unchanged"
    rows.append([f"that of Exercise {number[-1]}", result, f"{round(growth)} MB"])

header = ["fault", f"mAP on {DATA}", "memory growth per epoch"]
table(header, [["none: the whole run above", mended_score, ""], *rows])

# %% tags=["claim"]
if IS_BCCD:
    assert rows[2][1] < 0.2 < rows[0][1] < mended_score, "Both should cost some score."

# %% [markdown]
# Exercise 3's fault is the one to fear. A score near zero makes you look, and so does a kernel that
# dies. But a score that is only disappointing gets blamed on the data, or on the learning rate.
#
# ### With a GPU: the full-size network
#
# `--full` trains the network of the paper: Darknet-53, on 416×416 pixels. Large convolutions on a GPU
# are where float16 pays: [PyTorch's recipe](https://pytorch.org/tutorials/recipes/recipes/amp_recipe.html)
# expects two to three times the speed for its own example. This network is too much for a CPU, and we
# have not measured its score. If you have a GPU, run this in a new cell:
#
# ```python
# %run train_cells.py --full --epochs 60
# ```
#
# ## Twelve questions on the whole course
#
# They come in no order, as faults do. Each answer links to its lesson.

# %% [markdown] tags=["quiz"]
# **1. The first step of a loop runs, and the second raises "a second time". What do you look for?**
#
# - [x] A tensor with a graph that was made before step 2, and is used in it. :: Its graph was freed
#   by step 1. See [lesson 2](02_hourglass.ipynb#Look).
# - [ ] A missing `zero_grad()`. :: That clears `.grad`, and has nothing to do with the graph.
# - [ ] A write that overwrites a saved tensor. :: That gives the other message.

# %% [markdown] tags=["quiz"]
# **2. A distance is `(a - b).pow(2).sum().sqrt()`. The loss is finite, and the gradient is NaN. When?**
#
# - [ ] When `a` and `b` are far apart. :: The slope of a square root is small there.
# - [x] When `a` equals `b`. :: The slope of a square root is infinite at 0, and infinity times 0 is
#   NaN. See [lesson 11](11_nan_gradients.ipynb#A-norm-at-zero).
# - [ ] Only in float16. :: It happens in float64 too.

# %% [markdown] tags=["quiz"]
# **3. After `y = x.exp()`, you run `y += 1`. Why does backward fail?**
#
# - [ ] The `+=` freed the graph. :: Only backward frees saved tensors.
# - [ ] `exp` saved `x`, and `x` has changed. :: `x` is as it was.
# - [x] `exp` saved its own output, which is now overwritten. :: Its derivative is that output. See
#   [lesson 1](01_what_backward_needs.ipynb#Saved-tensors).

# %% [markdown] tags=["quiz"]
# **4. A GRU reads one long stream, chunk by chunk, with an update after each. What do you do with its
# hidden state between chunks?**
#
# - [ ] Reset it. :: That runs, but forgets what the stream has said so far.
# - [x] Detach it. :: The value carries over, and the old graph doesn't. See
#   [lesson 3](03_munkres_gru.ipynb#When-to-detach).
# - [ ] Keep it, with `retain_graph=True`. :: The update overwrites weights that the old graph saved.

# %% [markdown] tags=["quiz"]
# **5. A module keeps some of its layers in a plain Python list. On the CPU, what happens to them?**
#
# - [x] They get gradients, and never move. :: `parameters()` doesn't find them, so the optimizer
#   doesn't hold them. See [lesson 12](12_weights_that_never_move.ipynb#Look).
# - [ ] They get no gradient. :: Autograd records whatever runs, registered or not.
# - [ ] PyTorch raises an error. :: Only on a GPU, because `.to(device)` misses them too.

# %% [markdown] tags=["quiz"]
# **6. In a GAN, which tensor do you detach?**
#
# - [ ] The fakes, in the generator's loss. :: Then the generator gets no gradient.
# - [ ] The discriminator's output, in the generator's loss. :: That cuts the same path, further on.
# - [x] The fakes, in the discriminator's loss. :: That loss should train the discriminator alone. See
#   [lesson 7](07_two_losses.ipynb#Where-the-detach-goes).

# %% [markdown] tags=["quiz"]
# **7. Your custom Function's `backward` ignores `grad_output`, and the training works. What exposes
# the mistake?**
#
# - [x] Scaling the loss, as a `GradScaler` does. :: The incoming gradient is then no longer 1. See
#   [lesson 4](04_yolo_tiny.ipynb#A-node-of-our-own).
# - [ ] Anomaly mode. :: It looks for NaN, and this gradient is finite.
# - [ ] `retain_graph=True`. :: That only keeps the saved tensors.

# %% [markdown] tags=["quiz"]
# **8. You compute a backbone's features once, before the loop. You don't train it, but its weights
# still require grad. What else do you need?**
#
# - [ ] `backbone.eval()`, and nothing more. :: That changes BatchNorm and dropout. The graph is
#   still recorded.
# - [x] `torch.no_grad()` around that line. :: Then the features have no graph for the steps to share.
#   See [lesson 6](06_region_proposals.ipynb#Fix).
# - [ ] `features.clone()` in each step. :: A clone's graph still leads to the backbone's.

# %% [markdown] tags=["quiz"]
# **9. `y += 1` raises the in-place error in backward, and `y.data += 1` doesn't. Why?**
#
# - [ ] `.data` is a copy. :: It shares its memory with `y`.
# - [ ] Autograd corrects for the write. :: Autograd never learns of it.
# - [x] The write doesn't raise `y`'s version. :: So backward reads the new numbers, and gives a wrong
#   gradient. See [lesson 8](08_silent_faults.ipynb#Wrong-gradients).

# %% [markdown] tags=["quiz"]
# **10. The in-place message names a `HalfTensor`. What does that tell you?**
#
# - [x] Only the type of the saved tensor. :: Look for the write, as you would in float32. See
#   [lesson 5](05_yolov3_amp.ipynb#Look).
# - [ ] That autocast made the write. :: Autocast makes copies, and writes into nothing of yours.
# - [ ] That the scale is too large. :: Then the scaler would skip the update, with no error.

# %% [markdown] tags=["quiz"]
# **11. Under DDP, step 2 raises "Expected to have finished reduction". What happened in step 1?**
#
# - [ ] The loss was NaN. :: DDP averages a NaN like any other gradient.
# - [x] Some parameter got no gradient. :: DDP is still waiting for it. See
#   [lesson 13](13_bigger_models.ipynb#DistributedDataParallel).
# - [ ] A saved tensor was overwritten. :: That raises the in-place error, in backward.

# %% [markdown] tags=["quiz"]
# **12. When is `retain_graph=True` the right fix?**
#
# - [ ] Whenever the message suggests it. :: The message always does.
# - [ ] When each step needs the graph of the step before. :: The update between them overwrites
#   weights that the old graph saved.
# - [x] When two backward calls share nodes, with no update between them. :: Pass it to the first call
#   only. See [lesson 1](01_what_backward_needs.ipynb).

# %% [markdown]
# ### Remember
#
# - One fault hides the next. Mend the first, run again, and don't stop when the errors do.
# - When a loss is not finite, look at the batch before you blame the network.
# - Before a long run, ask three things. Does every weight get a gradient? Is the memory level? Does
#   each output depend on the inputs that it should?
#
# For the next program that you take over, start with `autograd-clinic diagnose --steps 20 train.py`,
# and keep [the method](09_your_own_code.ipynb#The-method) at hand.

# %% tags=["test"]
log = run_script(mended_copy(["14.1"]), "--epochs", 1)["smoothed"]
assert not log.isfinite(), "The second fault should show in the first epoch."

# The leak changes no gradient.
whole = run_script(mended_copy(EXERCISES), "--epochs", 1)["model"]
leaking = run_script(mended_copy(["14.1", "14.2", "14.3", "14.5"]), "--epochs", 1)[
    "model"
]
torch.testing.assert_close(whole.state_dict(), leaking.state_dict(), rtol=0, atol=0)
