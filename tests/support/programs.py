"""From a seed, the source of a small training script. `program_runs` runs it.

The script reaches Shardplan only through `run`, so the same text is also the one-process script.
"""

import random
from dataclasses import dataclass

from support.compare import STRATEGIES
from support.program_models import ModelWriter

_IMPORTS = """\
import math
from collections import Counter, defaultdict
from types import SimpleNamespace
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint"""

_HELPERS = """\
calls, seen = Counter(), defaultdict(list)
def saw(name, *tensors):
    seen[name].append([x if x is None else x.detach().clone() for x in tensors])"""

_COUNTER = """\
def new_counter():
    total = 0
    def add(amount):
        nonlocal total
        total += amount
        return total
    return add"""


@dataclass(frozen=True)
class Program:
    seed: int
    ranks: int
    strategy: str
    feeding: str
    """How a batch reaches the model: "global", through "join", or as "local" inputs."""
    source: str
    features: frozenset[str]

    def __str__(self):
        lines = (f"{number:3}  {line}" for number, line in enumerate(self.source.splitlines(), 1))
        title = f"Program {self.seed}: {self.ranks} ranks, strategy {self.strategy!r}, {self.feeding!r} batches"
        return "\n".join([title, *lines])


def program(seed):
    return _ScriptWriter(seed).program()


class _ScriptWriter(ModelWriter):
    def __init__(self, seed):
        super().__init__(random.Random(seed))
        self.seed, self.ranks, self.strategy = seed, self.pick(2, 2, 3), self.pick(*STRATEGIES)
        self.feeding = self.pick("global", "global", "join", "local")
        self.local = self.feeding == "local"
        self.takes_ids = self.chance(0.15)
        self.rows = self._draw_rows()
        self.handles, self.lines = [], []
        self.container = None
        self.returned, self.input_trains = [], False
        """Of the latest forward: its outputs with a row for each of the batch, and whether `x` needs a gradient."""

    def program(self):
        self.container = self.model(self.takes_ids, other_outputs=not self.local)
        self._set_up()
        for step in range(self.pick(2, 3)):
            self.lines.append(f"\n# Step {step}")
            self._step(first=not step)
        x = "torch.randint(7, (rows,))" if self.takes_ids else "torch.randn(rows, WIDTH).double()"
        parts = [
            _IMPORTS,
            f"WIDTH = {self.pick(4, 6)}\ntorch.manual_seed({self.seed})",
            f"def draw(rows):\n    return {x}, torch.randn(rows, WIDTH).double(), torch.randint(WIDTH, (rows,))",
            _HELPERS,
            *[_COUNTER] * any("new_counter" in each for each in self.definitions),
            *self.definitions,
            "\n".join(self.lines),
        ]
        features = frozenset({*self.features, self.feeding, self.strategy})
        return Program(self.seed, self.ranks, self.strategy, self.feeding, "\n\n".join(parts) + "\n", features)

    def _sometimes(self, probability, feature):
        if happens := self.chance(probability):
            self.features.add(feature)
        return happens

    def _draw_rows(self):
        """How many rows each rank loads."""
        total = self.random.randint(3, 9)
        cuts = sorted(self.random.randint(0, total) for _ in range(self.ranks - 1))
        return tuple(end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True))

    def _feed(self):
        if self.feeding == "global":
            return f"x, y, labels = draw({sum(self.rows)})"
        if 0 in self.rows:
            self.features.add(f"empty_{self.feeding}_batch")
        own = f"run.own_rows(draw({sum(self.rows)}), {self.rows})"
        return f"x, y, labels = {own}" if self.local else f"x, y, labels = run.join({own})"

    def _set_up(self):
        ties, before, after, frozen = [], [], [], []
        if len(self.linears) > 1 and self._sometimes(0.15, "shared_weight"):
            ties.append("{}.weight = {}.weight".format(*self.random.sample(self.linears, 2)))
        if len(self.linears) > 1 and self._sometimes(0.2, "aliased_weight"):
            alias = "{}.weight.data = {}.weight.data".format(*self.random.sample(self.linears, 2))
            self.pick(before, after).append(alias + self.pick("", ".t()"))
        if self.parameters and self._sometimes(0.25, "frozen_parameter"):
            frozen.append(self.pick(*self.parameters))
            self.changes.append(f"{frozen[0]}.requires_grad_(not {frozen[0]}.requires_grad)")
        while self._sometimes(0.25, "parameter_hook"):
            self.pick(before, after).append(self._handle(self._parameter_hook(frozen)))
        while self._sometimes(0.3, "module_hook"):
            self.pick(before, after).append(self._handle(self._module_hook()))
        optimizer = self.pick(
            "SGD(model.parameters(), lr=0.05)",
            "SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.1)",
            "AdamW(model.parameters(), lr=0.05, eps=0.01)",
        )
        self.pick(before, after).append(f"optimizer = torch.optim.{optimizer}")
        self.lines += ["model = Model().double()", *ties, *before, *(f"{p}.requires_grad_(False)" for p in frozen)]
        self.lines += [self._feed(), "run.parallelize(model, x)", "calls.clear()", *self.resets, *after]

    def _handle(self, registration):
        self.handles.append(name := self.name("handle"))
        return f"{name} = {registration}"

    def _parameter_hook(self, frozen):
        parameter = self.pick("model.stem.weight", *(p for p in self.parameters if p not in frozen))
        if self.chance(0.6):
            return f"{parameter}.register_hook({self.gradient_hook()})"
        return f'{parameter}.register_post_accumulate_grad_hook(lambda p: saw("{self.name("hook")}", p.grad))'

    def _module_hook(self):
        module, name = self.pick("model", "model.stem", *self.modules, *self.modules), self.name("hook")
        if module == "model":  # Its outputs are a container, and under local inputs its tensors differ by rank.
            return f'model.register_{self.pick("forward", "forward_pre")}_hook(lambda *_: saw("{name}"))'
        factor, changes = self.factor(), self.chance(0.5)
        hooks = {
            "forward": ("args, out", "out", f"out * {factor}"),
            "forward_pre": ("args", "args[0]", "(args[0].flip(0),)"),
            "full_backward_pre": ("grads", "grads[0]", f"(grads[0] * {factor},)"),
            "full_backward": (
                "into, grads",
                "into[0], grads[0]",
                f"(into[0] if into[0] is None else into[0] * {factor},)",
            ),
        }
        kind = self.pick(*hooks)
        self.features.add(f"{kind}_hook")
        arguments, seen, result = hooks[kind]
        result = f" or {result}" * (changes and not (kind == "full_backward" and module == "model.stem"))
        return f'{module}.register_{kind}_hook(lambda module, {arguments}: saw("{name}", {seen}){result})'

    def _step(self, first):
        if not first:
            self._between_steps()
        terms = self._forward("first")
        if self._sometimes(0.2, "two_forwards"):
            self._change_settings(0.5)
            self._maybe_resize()
            terms = self.pick(terms, terms, []) + self._forward("second")
        retained = [] if self.local else self._use_activations(terms)
        if self._sometimes(0.15, "change_before_backward"):
            self._change_settings(0.8)
        self.lines.append(f"loss = {' + '.join(terms)}")
        self._backward(terms)
        self.lines += [f"run.note({x}, {x}.grad if {x}.retains_grad else None)" for x in retained]
        if self.modules and self._sometimes(0.15, "submodule_call"):
            self._call_submodule()
        self.lines += [
            "optimizer.step()",
            f"run.note_model(model, calls, seen{''.join(f', {x}' for x in self.watched)})",
        ]

    def _between_steps(self):
        if not self._sometimes(0.15, "accumulation"):
            self.lines.append(self.pick("optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=False)"))
        self._change_settings(0.7)
        self.lines += [change for change in self.changes if self.chance(0.4)]
        if self.handles and self._sometimes(0.15, "removed_hook"):
            self.lines.append(f"{self.pick(*self.handles)}.remove()")
        self._maybe_resize()
        if self._sometimes(0.1, "evaluation"):
            call = self._note_outputs("model(x)")
            self.lines += [self._feed(), "model.eval()", f"with torch.no_grad():\n    {call}", "model.train()"]

    def _change_settings(self, probability):
        self.lines += [f"{place} = {self.factor()}" for place in self.settings if self.chance(probability)]

    def _maybe_resize(self):
        if self._sometimes(0.35, "new_batch_size"):
            self.rows = self._draw_rows()

    def _note_outputs(self, value):
        return f"run.note_own_rows({value}, {self.rows})" if self.local else f"run.note({value})"

    def _forward(self, name):
        """Call the model, and return the terms of a loss on some of its outputs."""
        self.lines.append(self._feed())
        self.input_trains = not self.takes_ids and self._sometimes(0.1, "input_gradient")
        self.lines += [*["x.requires_grad_()"] * self.input_trains, f"{name} = model(x)"]
        self.lines.append(self._note_outputs(name))
        places = range(len(self.outputs)) if self.container == "tuple" else (f'"{key}"' for key in self.outputs)
        outputs = {f"{name}[{place}]": kind for place, kind in zip(places, self.outputs.values(), strict=True)}
        self.returned = [output for output, kind in outputs.items() if kind == "rows"]
        terms = []
        for output in self.random.sample(list(outputs), self.random.randint(1, len(outputs))):
            terms.append(self.name("term"))
            self.lines.append(f"{terms[-1]} = {self._loss(output, outputs[output])}")
        return terms

    def _loss(self, out, kind):
        if kind != "rows":
            return f"{out} * {self.factor()}" if kind == "scalar" else f"{out}.sin().sum() / 4"
        sums_and_means = [
            f"{out}.square().mean()",
            f"({out} * (y / 8)).sum()",
            f"F.mse_loss({out}, y)",
            f"F.cross_entropy({out}, labels)",
            f'F.cross_entropy({out}, labels, reduction="sum")',
            f"F.cross_entropy({out}, labels) / 4",
        ]
        others = [
            f'F.cross_entropy({out}, labels, reduction="sum") * (1 / len(labels))',
            f"(({out} - y).square() * (y > -0.5)).sum() / (1 + (y > -0.5).sum())",
            f"({out} @ {out}.t()).logsumexp(1).mean()",
            f"{out}[labels > 0].sin().sum() / 4",
            f"({out}.mean(0) * model.stem.weight[0]).sum()",
        ]
        return self.pick(*sums_and_means, *([] if self.local else others))

    def _use_activations(self, terms):
        """What a script does with the last forward's tensors. Returns those whose `grad` is to be compared."""
        retained = []
        for activation in [*self.kept, *self.returned]:
            odds = 0.35 if activation in self.kept else 0.08
            if self._sometimes(odds, "activation_hook"):
                self.lines.append(f"{activation}.register_hook({self.gradient_hook()})")
            if self._sometimes(odds, "retain_grad"):
                self.lines.append(f"{activation}.retain_grad()")
            if activation in self.kept and self._sometimes(odds, "loss_on_kept"):
                terms.append(f"{activation}.sin().mean()")
            if activation in self.kept or self.lines[-1].endswith("retain_grad()"):
                retained.append(activation)
        return retained

    def _backward(self, terms):
        if not self.local:
            self.lines.append("run.note(loss)")
        if not self.local and not self.reentrant:
            targets = [
                *self.kept,
                *self.kept,
                self.pick(*self.returned),
                "model.stem.weight",
                *["x"] * self.input_trains,
            ]
            if self._sometimes(0.4 if self.kept else 0.1, "autograd_grad"):
                target = self.pick(*targets)
                self.lines.append(
                    f"run.note(torch.autograd.grad(loss, {target}, retain_graph=True, allow_unused=True))"
                )
            if self._sometimes(0.06, "create_graph"):
                target = self.pick(*targets)
                self.lines += [
                    f"(slope,) = torch.autograd.grad(loss, {target}, create_graph=True, allow_unused=True)",
                    "loss = loss if slope is None else loss + slope.sin().square().sum() / 4",
                ]
        if self._sometimes(0.12, "retain_graph"):
            self.lines.append(f"{self.pick(*terms)}.backward(retain_graph=True)")
        self.lines.append("loss.backward()")
        if self.input_trains:
            self.lines.append(self._note_outputs("x.grad"))

    def _call_submodule(self):
        """It takes the global batch, however the model is fed."""
        self.lines += [
            f"direct = {self.pick(*self.modules)}(draw({self.random.randint(3, 7)})[1].requires_grad_())",
            "run.note(direct)",
            "direct.square().mean().backward()",
        ]
