"""Trials on the programs of real faults, for which earlier advice did harm."""

from tests.diagnosis.advice.trials import edited, fault
from tools import cases


def case(name, *options, both=None, right=None):
    """`both` edits the broken program and the fixed one: to be short, or to fill `grads`."""
    folder = cases.ROOT / "tests" / "cases" / "gradients" / name
    broken, fixed = (
        edited((folder / file).read_text(encoding="utf-8"), both or {})
        for file in ("broken.py", "fixed.py")
    )
    return fault(name, broken, *options, right=right or fixed, prelude="")


TRIALS = [
    *case(
        "edge-completion-gan",
        (
            "Run the forward pass for {`gen_loss`} again, after this update",
            {"self.dis_opt.step()": "self.dis_opt.step()\ngen_loss, _ = self.process(edges, mask)"},
            # The fixed program steps the generator first, which is as right but not the same.
            {
                "gen_loss, dis_loss = model.process(edges, mask)": "",
                "model.update(gen_loss, dis_loss)": "for turn, own in (1, model.dis_opt), "
                "(0, model.gen_opt):\n"
                "    model.zero_grad()\n"
                "    gen_loss, dis_loss = losses = model.process(edges, mask)\n"
                "    losses[turn].backward()\n"
                "    own.step()",
            },
        ),
        (
            "only for `{model.gen}`, move this update after its backward",
            {
                "self.dis_opt.step()": "",
                "gen_loss.backward()": "gen_loss.backward(inputs=list(model.gen.parameters()))\n"
                "self.dis_opt.step()",
            },
        ),
        both={"range(20)": "range(4)"},
    ),
    *case(
        "span-pointer-empty-passage",
        (
            "with `masked_fill` and `torch.finfo(dtype).min`",
            {"scores + mask.log()": "scores.masked_fill(mask == 0, torch.finfo(scores.dtype).min)"},
        ),
        (
            "drop the empty rows before this line",
            {
                "scores.log_softmax": "scores[mask.any(1)].log_softmax",
                "answer[:, None]": "answer[mask.any(1), None]",
                "picked[mask.any(1)]": "picked",
            },
        ),
        both={"[8] * 9": "[8]"},
    ),
    *case(
        "student-critic-from-votes",
        (
            "Call `{student_opt}.zero_grad()` just before this backward",
            {"student_loss.backward()": "student_opt.zero_grad()\nstudent_loss.backward()"},
        ),
        both={"range(25)": "range(4)"},
        right={
            "student_loss.backward()": "weights = list(student.parameters())\n"
            "for p, grad in zip(weights, torch.autograd.grad(student_loss, weights)):\n"
            "    p.grad = grad"
        },
    ),
    *case(
        "resumed-pair-encoder",
        (
            "`{opt}` has the newer model, `{trainer.model}`",
            {"self.loss(*pairs)": "PairLoss(self.model)(*pairs)"},
        ),
        both={"range(30)": "range(4)"},
    ),
    *case(
        "optimizer-holds-only-frozen",
        (
            "`requires_grad_(True)` on it, after the lines that freeze",
            {"for step": "net[3].requires_grad_(True)\nfor step"},
        ),
        both={"range(30)": "range(4)"},
    ),
    *case(
        "site-alignment-adversary",
        (
            "with no `.detach()`, `.item()`, `float()` or NumPy on the way",
            {".detach().item()": "", "append(confusion)": "append(float(confusion))"},
        ),
        both={"range(80)": "range(4)"},
    ),
    *case(
        "sticker-attack-sign-steps",
        (
            "Set `{self.patch}.grad = None` after each update",
            {".clamp(0, 1)": ".clamp(0, 1)\nself.patch.grad = None"},
        ),
        both={
            "torch.manual_seed": "grads = []\ntorch.manual_seed",
            "direction =": "grads.append(self.patch.grad * 1000)\ndirection =",
            "target, 30)": "target, 4)",
            "start).run(images, target, 15)": "start).run(images, target, 2)",
            "target, 15)": "target, 2)",
        },
    ),
    *case(
        "periodic-kernel-cache",
        (
            "compute {`calculator._kernel`} again in every call",
            {"self.prepare(cell)": "self._cell = None\nself.prepare(cell)"},
        ),
        both={
            "torch.manual_seed": "grads = []\ntorch.manual_seed",
            "frame = frame +": "grads += [forces, stress]\nframe = frame +",
            "range(10)": "range(4)",
        },
    ),
    *case(
        "actor-loss-pollutes-critic",
        (
            "{`actor_loss.backward()`} to its own weights: pass it `inputs=list({actor}.param",
            {"actor_loss.backward()": "actor_loss.backward(inputs=list(actor.parameters()))"},
        ),
        both={"range(200)": "range(4)"},
        right={
            "critic_loss.backward()\nactor_loss.backward()": "actor_loss.backward()\n"
            "critic.zero_grad()\ncritic_loss.backward()"
        },
    ),
]
