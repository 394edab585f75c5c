"""Writing the source of a small random model, for `programs`.

Each statement takes `h`, of shape (rows, WIDTH), to another such `h`. Thresholds are odd numbers that no value meets
exactly, so that rounding decides no branch.
"""

import itertools
import textwrap
from dataclasses import dataclass, field


@dataclass
class Scope:
    """One module's class, as it is written. `path` is how the script reaches the module."""

    name: str
    path: str
    attributes: list[str] = field(default_factory=list)
    init: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    linears: list[str] = field(default_factory=list)

    def source(self, argument):
        return "\n".join(
            [
                f"class {self.name}(nn.Module):",
                *indented(self.attributes),
                "    def __init__(self):",
                *indented(["super().__init__()", *self.init], 2),
                f"    def forward(self, {argument}):",
                *indented(self.body, 2),
            ]
        )


def indented(lines, levels=1):
    return [textwrap.indent(line, "    " * levels) for line in lines]


class ModelWriter:
    """Writes the definitions, and lists what the script may do with them. All entries are source text."""

    def __init__(self, random):
        self.random, self._numbers = random, itertools.count(1)
        self.features = set()
        self.definitions = []
        self.modules, self.linears, self.parameters, self.kept = [], [], [], []
        self.settings = []
        """Places to which the script may assign another number."""
        self.changes = []
        """Other statements that change what the model does."""
        self.watched, self.resets = [], []
        """Python state to compare, and the statements that undo what parallelize's trial run did to it."""
        self.outputs = {}
        """The kind of each output: "rows", "scalar" or "other"."""
        self.reentrant = False

    def name(self, stem):
        return f"{stem}{next(self._numbers)}"

    def factor(self):
        return self.random.choice([-1.25, -0.5, 0.25, 0.75, 1.5])

    def threshold(self):
        return self.random.choice([-0.1371, -0.0213, 0.0137, 0.1729])

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def linear(self, scope):
        """A new layer, or now and then one that is in use already."""
        if scope.linears and self.chance(0.2):
            self.features.add("reused_module")
            return self.random.choice(scope.linears)
        name, bias = self.name("linear"), self.chance(0.6)
        scope.init.append(f"self.{name} = nn.Linear(WIDTH, WIDTH, bias={bias})")
        scope.linears.append(f"self.{name}")
        self.modules.append(path := f"{scope.path}.{name}")
        self.linears.append(path)
        self.parameters += [f"{path}.weight", *[f"{path}.bias"] * bias]
        return f"self.{name}"

    def vector(self, scope):
        name = self.name("vector")
        scope.init.append(f"self.{name} = nn.Parameter(torch.randn(WIDTH) / 2)")
        self.parameters.append(f"{scope.path}.{name}")
        return f"self.{name}"

    def fresh(self, scope):
        """A statement after which no backward has saved `h`, so that it may be written to."""
        if self.chance(0.3):
            return f"h = {self.linear(scope)}(h) + 0.1"
        return self.pick(f"h = h * {self.factor()}", "h = h.clone()", "h = h + h.sin()")

    def setting(self, scope):
        """An expression for a number that the script changes between calls."""
        name = self.name("gain")
        kind = self.pick("attribute", "class_attribute", "global", "closure", "schedule")
        self.features.add(kind)
        if kind == "attribute":
            scope.init.append(f"self.{name} = 1.0")
            self.settings.append(f"{scope.path}.{name}")
            return f"self.{name}"
        if kind == "class_attribute":
            scope.attributes.append(f"{name} = 1.0")
            self.settings.append(f"{scope.name}.{name}")
            return self.pick(f"self.{name}", f"type(self).{name}")
        if kind == "global":
            self.definitions.append(f"{name} = 1.0")
            self.settings.append(name)
            return self.pick(name, f"sum({name} for _ in range(1))")
        if kind == "closure":
            self.definitions.append(f"{name} = (lambda value: lambda: value)(1.0)")
            self.settings.append(f"{name}.__closure__[0].cell_contents")
            return f"{name}()"
        self.definitions.append(f'{name} = SimpleNamespace(phases=[{{"gain": 1.0}}])')
        self.settings.append(f'{name}.phases[0]["gain"]')
        return self.settings[-1]

    def gradient_hook(self):
        """An expression for a hook on a tensor, which counts its calls and keeps what it sees."""
        result = self.pick("None", "-g", f"g * {self.factor()}", "g.clamp(-0.05, 0.05)", "g / (1 + g.norm())")
        return f'lambda g: saw("{self.name("hook")}", g) or {result}'

    def write(self, scope, count, statements):
        for _ in range(count):
            (statement,) = self.random.choices(list(statements), list(statements.values()))
            self.features.add(statement.__name__)
            scope.body += statement(self, scope)

    def block(self, scope, statements):
        name = self.name("block")
        inner = Scope(name.capitalize(), f"{scope.path}.{name}")
        self.write(inner, self.random.randint(1, 2), statements)
        inner.body.append("return h")
        self.definitions.append(inner.source("h"))
        scope.init.append(f"self.{name} = {inner.name}()")
        self.modules.append(inner.path)
        return f"self.{name}"

    def model(self, takes_ids, other_outputs):
        """Write the class `Model`. Its stem always trains, so that every output has a gradient."""
        scope = Scope("Model", "model")
        scope.init.append("self.stem = " + ("nn.Embedding(7, WIDTH)" if takes_ids else "nn.Linear(WIDTH, WIDTH)"))
        scope.body.append("h = self.stem(x)")
        for _ in range(self.random.randint(2, 5)):
            if self.chance(0.25):
                self._output(scope, other_outputs)
            self.write(scope, 1, STATEMENTS)
        if self.chance(0.2):
            self.features.add("unused_parameter")
            self.pick(self.linear, self.vector)(scope)
        scope.body.append(f"last = {self.linear(scope)}(h)" if self.chance(0.5) else "last = h")
        self.outputs["last"] = "rows"
        container = self.pick("tuple", "dict")
        entries = [name if container == "tuple" else f'"{name}": {name}' for name in self.outputs]
        scope.body.append(
            f"return ({', '.join(entries)},)" if container == "tuple" else f"return {{{', '.join(entries)}}}"
        )
        self.definitions.append(scope.source("x"))
        return container

    def _output(self, scope, other_outputs):
        self.features.add("several_outputs")
        name, kind = self.name("out"), self.pick("rows", "rows", "scalar", "other" if other_outputs else "scalar")
        if kind == "rows":
            value = f"{self.linear(scope)}(h)" if self.chance(0.5) else "h"
        elif kind == "scalar":
            value = self.pick("h.square().mean()", "h.logsumexp(1).sum() / len(h)")
        else:
            value = self.pick("h.sum(0)", "h.t()", "h[1:, :2]", f"h[h > {self.threshold()}]")
        scope.body.append(f"{name} = {value}")
        self.outputs[name] = kind


def dense(w, scope):
    return [w.pick("h = {}(h)", "h = {}(h).tanh()", "h = h + F.gelu({}(h))").format(w.linear(scope))]


def parameter(w, scope):
    if w.chance(0.3):
        return [f"h = h @ {w.linear(scope)}.weight"]
    return [w.pick("h = h * {}", "h = h + {}", "h = F.layer_norm(h, (WIDTH,), {}, eps=0.01)").format(w.vector(scope))]


def mixing(w, scope):
    return [
        w.pick(
            "h = h.softmax(1)",
            "h = h - h.mean(0) / 2",
            "h = (h @ h.t()).softmax(1) @ h",
            "h = h.cumsum(0) / len(h)",
            "h = h.roll(1, 0) + h / 2",
            "h = torch.cat(h.chunk(2, 1)[::-1], 1)",
            "h = h.reshape(len(h), 2, -1).transpose(1, 2).flatten(1)",
            "h = h + h.detach().sin()",
        )
    ]


def nested(w, scope):
    return [w.pick("h = {}(h)", "h = h + {}(h)").format(w.block(scope, STATEMENTS if scope.path == "model" else PURE))]


def checkpointed(w, scope):
    reentrant = w.chance(0.3)
    w.reentrant |= reentrant
    outside = list(w.modules)
    block = w.block(scope, {**PURE, batch_norm: 1, custom_function: 1})
    w.modules[:] = outside  # A plan recomputes without running Python again, so a hook here would count fewer calls.
    return [f"h = checkpoint({block}, h, use_reentrant={reentrant})"]


def batch_norm(w, scope):
    name = w.name("norm")
    scope.init += [f"self.{name} = nn.BatchNorm1d(WIDTH, eps=0.01, momentum={w.pick(0.1, 0.5, None)})"]
    w.modules.append(path := f"{scope.path}.{name}")
    w.parameters += [f"{path}.weight", f"{path}.bias"]
    w.changes.append(f"{path}.train(not {path}.training)")
    return [f"h = self.{name}(h)"]


def buffer(w, scope):
    name = w.name("average")
    scope.init.append(f'self.register_buffer("{name}", torch.randn(WIDTH))')
    update = w.pick(
        f"self.{name}.mul_(0.5).add_(h.detach().mean(0))",
        f"with torch.no_grad():\n    self.{name}[:2] = h[0, :2]",
        f"self.{name} = self.{name} / 2 + h.detach().mean(0)",
        f"self.{name}.data = h.detach().amax(0)",
        f"self.{name} += 0.25",
    )
    w.changes.append(f"{scope.path}.{name}.mul_(0.5)")
    use = w.pick(f"h = h - self.{name}", f"h = h * self.{name}.clone()")
    return w.pick([update, use], [use, update])


def reads_setting(w, scope):
    setting = w.setting(scope)
    return [w.pick(f"h = h * {setting}", f"h = h.tanh() + {setting}", f"h = h.sin() if {setting} > 0.5 else h.cos()")]


def rebound_function(w, scope):
    name = w.name("activation")
    scope.init.append(f"self.{name} = torch.tanh")
    w.changes.append(f"{scope.path}.{name} = {w.pick('torch.sin', 'F.silu')}")
    return [f"h = self.{name}(h)"]


def counted(w, scope):
    return [f'calls["{w.name("forward")}"] += 1']


def counter(w, scope):
    name, kind = w.name("count"), w.pick("attribute", "class", "closure", "list")
    if kind == "attribute":
        scope.init.append(f"self.{name} = 0")
        step, value = f"self.{name} += 1", f"self.{name}"
        w.watched.append(f"{scope.path}.{name}")
    elif kind == "class":
        scope.attributes.append(f"{name} = 0")
        step, value = f"{scope.name}.{name} += 1", f"self.{name}"
        w.watched.append(f"{scope.name}.{name}")
        w.resets.append(f"{scope.name}.{name} = 0")
    elif kind == "closure":
        w.definitions.append(f"{name} = new_counter()")
        step, value = f"{name}(1)", f"{name}(0)"
        w.watched.append(value)
        w.resets.append(f"{name}(-{value})")
    else:
        scope.init.append(f"self.{name} = []")
        step, value = f"self.{name}.append(h.detach().mean())", f"len(self.{name})"
        w.watched.append(f"{scope.path}.{name}")
    if w.chance(0.4):
        return [step, f"if {value} % 2:\n    h = {w.linear(scope)}(h)"]
    return [step, f"h = h * (1 + {value} / 8)"]


def _write_to(w, target):
    return w.pick(
        f"{target}.mul_({w.factor()})",
        f"{target}.add_(0.0131).relu_()",
        f"{target}.clamp_(-0.2171, 0.3119)",
        f"{target}.fill_({w.factor()})" if target != "h" else "h.masked_fill_(h > 0.1729, 0.5)",
    )


def _view(w):
    return w.pick("h[:, 1:3]", "h[0]", "h[1:]", "h.t()[1]", "h.diagonal()", "h[::2, ::2]", "h.unsqueeze(0)[0, -1]")


def in_place(w, scope):
    if w.chance(0.25):
        return [w.fresh(scope), w.pick("h += {}", "h[-1] = {}").format(w.vector(scope))]
    others = ["h[1:, 0] += h[:-1, 1].clone()", f"h[h > {w.threshold()}] = {w.factor()}"]
    return [w.fresh(scope), w.pick(_write_to(w, "h"), _write_to(w, _view(w)), _write_to(w, _view(w)), *others)]


def write_across_a_look(w, scope):
    look = w.pick("look = h.mean().item()", f"look = bool(h[0, 0] > {w.threshold()})", "look = h[0].tolist()[1]")
    write = _write_to(w, w.pick("view", "h"))
    if w.chance(0.3):
        write = f"with torch.no_grad():\n    {_write_to(w, 'h')}"
    middle = w.pick([look, write], [write, look], [look, write, look])
    return [w.fresh(scope), f"view = {_view(w)}", *middle, "h = h + view.sum() / 8 + look / 4"]


def write_outside_autograd(w, scope):
    target = w.pick("h", _view(w))
    write = w.pick(
        f"with torch.no_grad():\n    {_write_to(w, target)}",
        _write_to(w, f"{target}.detach()"),
        _write_to(w, f"{target}.data"),
    )
    return [w.fresh(scope), write]


def write_to_parameter(w, scope):
    vector = w.vector(scope)
    write = w.pick(f"with torch.no_grad():\n    {vector}.clamp_(-0.3, 0.3)", f"{vector}.data.mul_(0.75)")
    return [write, f"h = h + {vector}"]


def branch(w, scope):
    value = w.pick("h.mean()", "h[0, 0]", "h[-1].sum().item()")
    test = w.pick(f"{value} > {w.threshold()}", f"(h[:, 0] > {w.threshold()}).all()")
    return [f"if {test}:", *indented(dense(w, scope)), "else:", *indented(w.pick(dense, mixing)(w, scope))]


def number_from_values(w, scope):
    flags = f"(h[0] > {w.threshold()})"
    return [
        w.pick(
            "h = h / (1 + h.abs().max().item())",
            "h = h * math.cos(float(h.detach().sum()))",
            f"h = h + h[:, : 1 + sum({flags}.tolist())].mean(1, keepdim=True)",
            f"for _ in range(int({flags}.sum()) % 3):\n    h = h.sin() + 0.25",
        )
    ]


def shape_from_values(w, scope):
    mask, layer = f"h[:, 0] > {w.threshold()}", w.linear(scope)
    return w.pick(
        [f"h = h + {layer}(h[{mask}]).sum(0) / 4"],
        [f"picked = {layer}(h).masked_select(h > {w.threshold()})", "h = h + picked.sum() / (1 + len(picked))"],
        [f"rows = ({mask}).nonzero()[:, 0]", f"h = h.index_add(0, rows, {layer}(h[rows]))"],
        [f"(rows,) = torch.where({mask})", "h = h.clone()", f"h[rows] = {layer}(h[rows]).tanh()"],
    )


def custom_function(w, scope):
    name = w.name("Function")
    w.settings.append(f"{name}.gain")
    forward, backward = w.pick(
        ("h.sin()", f"g * h.cos() * {name}.gain"),
        ("h.clone()", f"g + h * {name}.gain / 8"),
        ("h.view_as(h)", f"-{name}.gain * g"),
        ("h.tanh()", f'g * calls["{name}"] / 2'),
        ("h * 2", f"g * {name}.gain / (1 + g.abs().max().item())"),
    )
    w.definitions.append(
        f"class {name}(torch.autograd.Function):\n"
        "    gain = 1.0\n"
        "    @staticmethod\n"
        "    def forward(ctx, h):\n"
        "        ctx.save_for_backward(h)\n"
        f"        return {forward}\n"
        "    @staticmethod\n"
        "    def backward(ctx, g):\n"
        "        (h,) = ctx.saved_tensors\n"
        f'        calls["{name}"] += 1\n'
        f"        return {backward}"
    )
    return [f"h = {name}.apply(h)"]


def hook_in_forward(w, scope):
    return [f"if h.requires_grad:\n    h.register_hook({w.gradient_hook()})"]


def kept(w, scope):
    name = w.name("kept")
    w.kept.append(f"{scope.path}.{name}")
    retain = ["if h.requires_grad:\n    h.retain_grad()"] * w.chance(0.3)
    return [*dense(w, scope), *retain, f"self.{name} = h"]


def gradient_in_forward(w, scope):
    inner = f"torch.autograd.grad({w.linear(scope)}(h).sin().sum(), h, create_graph={w.chance(0.7)})[0]"
    return [f"if h.requires_grad:\n    h = h + {inner}"]


PURE = {dense: 6, parameter: 2, mixing: 2, in_place: 1}
STATEMENTS = {
    **PURE,
    nested: 3,
    checkpointed: 1,
    batch_norm: 1,
    buffer: 1.5,
    reads_setting: 2,
    rebound_function: 0.5,
    counted: 0.5,
    counter: 1.5,
    write_across_a_look: 1,
    write_outside_autograd: 1,
    write_to_parameter: 0.3,
    branch: 1,
    number_from_values: 1,
    shape_from_values: 1,
    custom_function: 1.5,
    hook_in_forward: 1,
    kept: 2.5,
    gradient_in_forward: 0.3,
}
"""How often each statement is drawn."""
