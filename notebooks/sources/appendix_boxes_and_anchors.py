# %% [markdown]
# # Appendix: boxes and anchors
#
# Lessons 4, 5 and 6 build networks that find objects in an image. They share five ideas: boxes,
# IoU, anchors, NMS and mAP. Nothing here is about
# autograd. Allow 13 minutes.

# %%
import matplotlib.pyplot as plt
import torch

# %%
from autograd_clinic.datasets.scenes import held_out_scenes
from autograd_clinic.detection.anchors import anchor_grid, anchor_shapes
from autograd_clinic.detection.boxes import iou, to_centres
from autograd_clinic.detection.metrics import average_precision, precision_and_recall
from autograd_clinic.detection.nms import nms
from autograd_clinic.teaching import browse, set_up, show, table
from autograd_clinic.teaching.pictures import BLUE, GREY, ORANGE
from autograd_clinic.teaching.plots.scenes import add_boxes, add_grid, scene_panels

set_up()

# %% [markdown]
# ## Boxes
#
# All three lessons use the same kind of scene: up to three handwritten digits on 64×64 noisy
# pixels. Each digit has a **bounding box**, a rectangle around it, and a class **label**, 0 to 9.
# These right answers are called the **ground truth**. Some scenes are empty.

# %%
images, objects = held_out_scenes()
panels = scene_panels(images[:4])
for panel, (boxes, labels) in zip(panels, objects):
    add_boxes(panel, boxes, labels.tolist())
show(panels[0].figure, alt="Four scenes, with a labelled box around each digit.")

# %% [markdown]
# A box is four numbers, in pixels from the top left corner. We store its **corners**: left, top,
# right, bottom. Networks usually predict its **centre**, width and height. Here is the first
# scene's 6, in both forms.

# %%
image, (true_boxes, _) = images[0], objects[0]
box, other_box = true_boxes  # the 6 and the 3
print("corners:        ", box.tolist())
print("centre and size:", to_centres(box).tolist())

# %% [markdown]
# ## IoU
#
# How close is a predicted box to a true box? Divide the area that they share by the area that they
# cover together. That is the **intersection over union**, or IoU: 1 for equal boxes, 0 for boxes
# that don't touch.
#
# By hand: take two 4×4 boxes, one moved 2 to the right. They share 2 × 4 = 8, and together cover
# 16 + 16 − 8 = 24. The IoU is 8 / 24.

# %%
iou(torch.tensor([0.0, 0, 4, 4]), torch.tensor([2.0, 0, 6, 4]))

# %% [markdown]
# A prediction usually counts as right if its IoU is 0.5 or more.

# %% [markdown] tags=["predict"]
# **Predict.** The box of the 6 is 20 pixels wide. How far can a perfect prediction slide sideways,
# and still count as right?
#
# - [ ] 2 pixels :: There is more room than that: the IoU is still 18 / 22 = 0.82.
# - [x] 6 pixels :: The boxes then share 14 of 26 columns, an IoU of 0.54. The IoU reaches 0.5 when
#   a box has moved by a third of its width.
# - [ ] 10 pixels :: Half of each box is then shared, but the union has grown too: 10 / 30 = 0.33.


# %%
def slide(pixels):
    guess = box + torch.tensor([pixels, 0, pixels, 0])
    title = f"moved by {pixels}: IoU {iou(guess, box):.2f}"
    (panel,) = scene_panels([image], [title])
    add_boxes(panel, box[None], ["true"])
    add_boxes(panel, guess[None], colour=ORANGE, dashed=True)
    return panel.figure


browse(12, lambda i: slide(i + 1), alt="A moved box and a true box.", label="pixels")

# %% tags=["claim"]
moved = torch.tensor([[2], [6], [7], [10]]) * torch.tensor([1, 0, 1, 0]) + box
assert torch.allclose(
    iou(moved, box), torch.tensor([18 / 22, 14 / 26, 13 / 27, 1 / 3])
), "The four shifts should give the IoUs that the text names."

# %% [markdown]
# ## Anchors
#
# A network has a fixed number of outputs, but a scene has any number of objects. So a detector lays
# a **grid** over the image, and predicts a few boxes in every cell. The width of a cell, in pixels,
# is the grid's **stride**.
#
# Each prediction can start from an **anchor box**: a box of fixed size, centred on the cell. The
# network then only says whether an object is there, and how to shift and stretch the anchor to fit
# it.
#
# We take two sizes, each as a square and as a box 1.5 times as high as wide. Four shapes in each of
# 4×4 cells make 64 anchors.

# %%
shapes = anchor_shapes(sides=[16, 26], ratios=[1, 1.5])
anchors = anchor_grid(shapes, rows=4, columns=4, stride=16)

(panel,) = scene_panels([image], [f"4 of the {len(anchors)} anchors"])
add_grid(panel, cells=4)
add_boxes(panel, anchors.view(4, 4, -1, 4)[1, 1], colour=ORANGE, dashed=True)
show(panel.figure, alt="Four anchors on one cell of a 4×4 grid.")

# %% [markdown]
# In training, each true box is assigned to the anchors that overlap it most. Those are
# **positive**, and learn to predict that box. Anchors far from any object are **negative**, and
# learn to predict "no object".

# %%
overlaps = iou(anchors, box)

(panel,) = scene_panels([image], [f"the best anchor: IoU {overlaps.max():.2f}"])
add_grid(panel, cells=4)
add_boxes(panel, anchors[overlaps.argmax()][None], colour=ORANGE, dashed=True)
add_boxes(panel, box[None], ["true"])
show(panel.figure, alt="A digit's true box, and the anchor that overlaps it most.")
assert overlaps.max() < 0.5, "No anchor should reach an IoU of 0.5 with this box."

# %% [markdown]
# Even the best anchor has an IoU under 0.5. The network must correct it.
#
# ## NMS
#
# Each predicted box has a **score**, which says how confident the network is. Neighbouring anchors
# often find the same object. **Non-maximum suppression** (NMS) removes the duplicates:
#
# 1. Keep the box with the highest score.
# 2. Drop every box whose IoU with it is above a threshold.
# 3. Repeat with the boxes that are left.

# %% [markdown] tags=["predict"]
# **Predict.** Three boxes around the 6 have scores of 0.9, 0.6 and 0.5. One around the 3 has 0.8.
# Which boxes does NMS keep?
#
# - [ ] Only the one with 0.9. :: A box suppresses only boxes that overlap it. The one on the 3
#   doesn't.
# - [x] The ones with 0.9 and 0.8. :: The best box on the 6 suppresses the two that overlap it. The
#   box on the 3 overlaps none of them, so it stays.
# - [ ] All with a score over 0.5. :: NMS has no threshold for the score. The box with 0.6 is
#   dropped because it overlaps a better one.

# %%
guesses = torch.stack([box, box + 2, box - 2, other_box + 1])
scores = torch.tensor([0.9, 0.6, 0.5, 0.8])
kept = nms(guesses, scores, max_iou=0.4)

before, after = scene_panels([image, image], ["before NMS", "after NMS"])
add_boxes(before, guesses, colour=ORANGE)
add_boxes(after, guesses[kept], [f"{score:.1f}" for score in scores[kept]], ORANGE)
show(before.figure, alt="The boxes before NMS, and after it.")

# %% tags=["claim"]
assert kept.tolist() == [0, 3], "NMS should keep the first box and the last."

# %% [markdown]
# ## mAP
#
# To judge a detector, take one class, and sort its predictions for all images by score. A
# prediction is a **true positive** if it has an IoU of 0.5 or more with a true box that no
# higher-scoring prediction has matched. Otherwise it is a **false positive**. Going down the list,
# we track two fractions.
#
# - **Precision**: how many of the predictions so far are true positives?
# - **Recall**: how many of the true boxes have been found so far?
#
# Say that there are four true boxes, and five predictions.

# %%
sorted_scores = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5])
hits = torch.tensor([True, True, False, True, False])
precision, recall = precision_and_recall(sorted_scores, hits, true_count=4)

words = ["true positive" if hit else "false positive" for hit in hits]
rows = zip(sorted_scores.tolist(), words, precision.tolist(), recall.tolist())
table(["score", "prediction", "precision", "recall"], list(rows))

# %% [markdown]
# At each recall, plot the best precision at that recall or a higher one. The area under that line
# is the **average precision**.
#
# By hand: precision is 1 up to a recall of 0.5, and 0.75 from there to a recall of 0.75. The fourth
# box is never found. So the area is 0.5 × 1 + 0.25 × 0.75 = 0.69.

# %%
best_from_here = precision.flip(0).cummax(0).values.flip(0)
figure, axes = plt.subplots(figsize=(4.6, 2.6))
axes.stairs(best_from_here, [0, *recall], fill=True, color=BLUE, alpha=0.25)
axes.plot(recall, precision, "o", color=GREY)
axes.text(0.06, 0.45, f"average precision {average_precision(precision, recall):.2f}")
axes.set(xlim=(0, 1), ylim=(0, 1.1), xlabel="recall", ylabel="precision")
axes.set_title("one dot after each prediction")
show(figure, alt="Precision against recall. The shaded area is 0.69.")

# %% [markdown]
# The mean of that area over all classes is the **mean average precision**, or mAP. In `mAP@0.5`,
# the number is the IoU that a true positive needs.
#
# The network of lesson 6 proposes boxes without classes. It is judged by the recall of its ten best
# proposals.
#
# ### Remember
#
# - **IoU** measures the overlap of two boxes, from 0 to 1.
# - A detector predicts boxes in every cell of a grid, often from **anchors**. **NMS** removes
#   duplicates.
# - **mAP** is 1 when every object is found, and every false positive scores lower than every true
#   one.
#
# On to [4. YOLO-Tiny](04_yolo_tiny.ipynb), [5. YOLOv3](05_yolov3_amp.ipynb) or
# [6. Region proposals](06_region_proposals.ipynb).
#
# The digits are from *Optical Recognition of Handwritten Digits*, by E. Alpaydin and C. Kaynak, as
# shipped with scikit-learn.
