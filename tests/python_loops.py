"""Python loops over recurrent cells, as users spell them."""

import random

import torch
import torch.nn.functional as F
from torch import nn

INPUTS, WIDTH = 6, 20


class Layers(nn.Module):
    """Runs a function that takes it, for its layers."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.lstm, self.gru = nn.LSTMCell(INPUTS, WIDTH), nn.GRUCell(INPUTS, WIDTH)
        self.upper, self.plain = nn.GRUCell(WIDTH, WIDTH), nn.RNNCell(INPUTS, WIDTH)
        self.joint, self.head = nn.Linear(INPUTS + WIDTH, WIDTH), nn.Linear(WIDTH, 5)
        self.given = nn.ModuleList(nn.Linear(INPUTS, WIDTH) for _ in range(5))
        self.recalled = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.wide, self.narrow = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.words = nn.Embedding(9, INPUTS)

    def forward(self, x):
        return self.function(self, x, x.new_zeros(len(x), WIDTH))


def lstm(own, x, _):
    state, outputs = None, []
    for step in x.unbind(1):
        state = own.lstm(step, state)
        outputs.append(state[0])
    return torch.stack(outputs, 1), *state


def joint_with_a_head(own, x, h):
    outputs = []
    for step in x.unbind(1):
        h = own.joint(torch.cat([step, h], 1)).tanh()
        outputs.append(own.head(h).log_softmax(1))
    return torch.stack(outputs)


def backwards_in_place(own, x, h):
    outputs = x.new_empty(len(x), x.shape[1], WIDTH)
    for step in reversed(range(x.shape[1])):
        h = own.joint(torch.cat([h, x[:, step]], 1)).relu()
        outputs[:, step] = h
    return outputs


def two_layers(own, x, h):
    upper, outputs = h + 1, [h]
    for step in x.unbind(1):
        h = own.gru(step, h)
        upper = own.upper(h, upper)
        outputs.append(upper)
    return torch.cat(outputs, 1)


def both_ways(own, x, h):
    back = h
    for step in range(x.shape[1]):
        h, back = own.gru(x[:, step], h), own.plain(x[:, -1 - step], back)
    return h, back


def masked(own, x, h):
    is_live = torch.arange(x.shape[1], device=x.device) < 4 + 9 * x[:, :1, 0].abs()
    for step in range(x.shape[1]):
        h = torch.where(is_live[:, step, None], own.gru(x[:, step], h), h)
    return h


def a_layer_for_each_gate(own, x, h):
    for step in x.unbind(1):
        keeps = (own.given[0](step) + own.recalled[0](h)).sigmoid()
        h = keeps * h + (1 - keeps) * (own.given[1](step) + own.recalled[1](h)).tanh()
    return h


def sliced_gates(own, x, h):
    for step in range(x.shape[1]):
        gates = F.linear(x[:, step], own.gru.weight_ih) + h @ own.gru.weight_hh.T
        levels = gates[:, : 2 * WIDTH].sigmoid()
        h = levels[:, :WIDTH] * h + levels[:, WIDTH:] * gates[:, 2 * WIDTH :].tanh()
    return h


def embedded_with_a_loss(own, x, h):
    words, loss = (x[:, :, 0].abs() * 2).long().clamp(max=4), 0
    for step in range(x.shape[1]):
        h = own.plain(own.words(words[:, step]), h)
        loss = loss + F.cross_entropy(own.head(h), words[:, step])
    return loss


def an_unlike_first_step(own, x, _):
    h = own.given[0](x[:, 0])
    for number, step in enumerate(x.unbind(1)):
        h = own.gru(step if number else step * 2, h)
    return h


def twice(own, x, h):
    for steps in (x, x.flip(1).sin()):
        for step in steps.unbind(1):
            h = own.gru(step, h)
        h = h.softmax(1)
    return h


def no_input(own, x, _):
    h = own.given[0](x[:, 0])
    for step in range(x.shape[1]):
        h = h + x[0, step, 0] * own.recalled[0](h).tanh()
    return h


def normed(own, x, h):
    for step in x.unbind(1):
        h = F.layer_norm(own.gru(step, h), [WIDTH])
    return h


def normed_lstm(own, x, h):
    cell, c, outputs = own.lstm, h, []
    for step in x.unbind(1):
        given = F.layer_norm(F.linear(step, cell.weight_ih), [4 * WIDTH], cell.bias_ih + 1)
        recalled = F.layer_norm(F.linear(h, cell.weight_hh), [4 * WIDTH], None, cell.bias_hh)
        takes, keeps, new, shows = (given + recalled).chunk(4, 1)
        c = keeps.sigmoid() * c + takes.sigmoid() * new.tanh()
        h = shows.sigmoid() * F.layer_norm(c, [WIDTH]).tanh()
        outputs.append(h)
    return torch.stack(outputs)


def norms_written_out(own, x, h):
    for step in x.unbind(1):
        h = own.plain(step, h)
        h = (h - h.mean(1, keepdim=True)) / (h.std(1, keepdim=True) + 1e-3)
        h = F.normalize(F.rms_norm(h, [WIDTH], own.joint.bias) + 1)
    return h


def with_a_softmax(own, x, h):
    for step in x.unbind(1):
        h = own.joint(torch.cat([step, h], 1)).softmax(1)
    return h


def reset_before_the_product(own, x, h):
    outputs = []
    for step in x.unbind(1):
        keeps = (own.given[0](step) + own.recalled[0](h)).sigmoid()
        resets = (own.given[1](step) + own.recalled[1](h)).sigmoid()
        h = keeps * h + (1 - keeps) * own.joint(torch.cat([step, resets * h], 1)).tanh()
        outputs.append(h)
    return torch.stack(outputs)


def normed_residual_block(own, x, h):
    for step in x.unbind(1):
        inner = own.recalled[0](F.layer_norm(h + own.given[0](step), [WIDTH]))
        h = h + own.recalled[1](F.gelu(inner))
    return h


def wider_inside(own, x, h):
    for step in x.unbind(1):
        h = h + own.narrow(own.wide(h + own.given[0](step)).tanh())
    return h


def gated_by_single_units(own, x, h):
    for step in x.unbind(1):
        gates = own.wide(h)
        new = (own.given[0](step) + gates[:, :WIDTH]).tanh()
        h = new * gates[:, WIDTH + 3, None].sigmoid() + h.double().mean(1, keepdim=True).float()
    return h


def three_products_deep(own, x, h):
    for step in x.unbind(1):
        inner = own.recalled[1]((own.recalled[0](h) + own.given[0](step)).tanh()).tanh()
        h = h + 0.1 * own.recalled[2](inner)
    return h


def normed_over_the_batch(own, x, h):
    for step in x.unbind(1):
        h = own.gru(step, h)
        h = h - h.mean(0) + h.mean()
    return h


def fed_back(own, x, h):
    for step in x.unbind(1):
        h = own.gru(step + own.head(h)[:, :1], h)
    return h


def five_gates(own, x, h):
    for step in x.unbind(1):
        pairs = zip(own.given, own.recalled, strict=True)
        h = sum((given(step) + recalled(h)).tanh() for given, recalled in pairs) / 5
    return h


def one_odd_step(own, x, h):
    for number, step in enumerate(x.unbind(1)):
        h = own.gru(step, h) * (0.5 if number == 5 else 0.9)
    return h


def out_of_order(own, x, h):
    for step in (0, 1, 2, 3, 5, 4, 6, 7, 8, 9, 10):
        h = own.gru(x[:, step], h)
    return h


def shuffled_units(own, x, h):
    for step in x.unbind(1):
        h = own.gru(step, h).flip(1)
    return h


def two_steps_back(own, x, h):
    older = h
    for step in x.unbind(1):
        h, older = own.plain(step, h) + older, h
    return h


REDUCING = [normed_lstm, norms_written_out, with_a_softmax, gated_by_single_units]
STAGED = [reset_before_the_product, normed_residual_block, three_products_deep]


class RandomCell(nn.Module):
    def __init__(self, seed):
        super().__init__()
        source = random.Random(seed)
        self.seed, self.width = seed, source.choice([2, 7, 33])
        self.gates, self.states = source.randint(1, 4), source.randint(1, 3)
        self.given = nn.Linear(INPUTS, self.gates * self.width)
        self.weight = nn.Parameter(torch.randn(self.width, self.gates * self.width) / self.width)
        self.starts = nn.Parameter(torch.randn(self.states, self.width))

    def _step(self, x, states, recipe):
        values = [*(self.given(x) + states[0] @ self.weight).chunk(self.gates, 1), *states]
        for op, a, b in recipe:
            values.append(op(values[a % len(values)], values[b % len(values)]).sin())
        return [
            (values[-1 - n] + values[n % self.gates] - states[n - 1]).tanh()
            for n in range(self.states)
        ]

    def forward(self, x, recipe):
        states, outputs = [start.expand(x.shape[1], -1) for start in self.starts], []
        for step in x:
            states = self._step(step, states, recipe)
            outputs.append(states[-1])
        return torch.stack(outputs, self.seed % 3), states[0]


def random_cell(seed, device, more_steps=0):
    source, model = random.Random(seed), RandomCell(seed).to(device)
    ops = [torch.add, torch.sub, torch.mul, torch.maximum]
    recipe = [(source.choice(ops), source.randrange(99), source.randrange(99)) for _ in range(5)]
    steps = source.randint(8, 14) + more_steps
    return model, torch.randn(steps, source.choice([1, 2, 9]), INPUTS, device=device), recipe


ACROSS_UNITS = [
    lambda x: F.layer_norm(x, x.shape[1:]),
    lambda x: x.softmax(1),
    lambda x: x - x.amax(1, keepdim=True),
    lambda x: x / (1 + x.square().mean(1, keepdim=True)),
    lambda x: x * x[:, -1:].cos(),
    lambda x: x + x.var(1, keepdim=True),
    torch.sin,
]


class RandomStages(nn.Module):
    """Each stage multiplies one of the values so far, and may reduce its gates."""

    def __init__(self, seed):
        super().__init__()
        source = random.Random(seed)
        self.width, gates = source.choice([5, 16, 37]), source.randint(1, 3)
        self.layers = nn.ModuleList(
            nn.Linear(self.width, gates * self.width) for _ in range(source.randint(1, 3))
        )
        self.given = nn.Linear(INPUTS, self.width)
        self.recipe = [(source.choice(ACROSS_UNITS), source.randrange(99)) for _ in self.layers]
        self.shape = source.randint(9, 12), source.choice([1, 2, 9]), INPUTS

    def forward(self, x):
        h, outputs = self.given(x[0]).cos(), []
        for step in x:
            values = [self.given(step), h]
            for layer, (function, pick) in zip(self.layers, self.recipe, strict=True):
                gates = function(layer(values[-1])).split(self.width, 1)
                values.append((sum(gates) + values[0] * values[pick % len(values)]).tanh())
            h = values[-1]
            outputs.append(h)
        return torch.stack(outputs)
