"""The whole models on PyTorch, eager or compiled.

A builder returns (modules, forward, maker of the i-th batch, optimizer or None, clipping norm or
None). It applies `fuse` to what is worth compiling: all that lies outside the built-in recurrent
layers, but only the step of a Python loop, which would be unrolled anew for each length.
"""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from whole_sizes import CYCLE, lengths, mask, reals, words

MODELS = {}
# These are little but nn.LSTM, which torch.compile leaves as it is.
EAGER_ONLY = ("speech_train", "forecast_train")


def model(build):
    MODELS[build.__name__] = build
    return build


def torch_step(s, threads, fuse=lambda function: function):
    if s.model not in MODELS:
        return None
    torch.set_num_threads(threads)
    modules, forward, batch, optimizer, norm = MODELS[s.model](s, fuse)
    batches = itertools.cycle([list(map(torch.as_tensor, batch(i))) for i in range(CYCLE)])
    weights = list(nn.ModuleList(modules).parameters())
    update = optimizer and optimizer(weights)

    def step():
        if not update:
            with torch.inference_mode():
                return forward(*next(batches))
        update.zero_grad()
        loss = forward(*next(batches))
        loss.backward()
        if norm:
            nn.utils.clip_grad_norm_(weights, norm)
        update.step()
        return loss

    return step


def compiled_step(s, threads):
    return None if s.model in EAGER_ONLY else torch_step(s, threads, torch.compile)


def adam(weights):
    return torch.optim.Adam(weights, 1e-3, fused=True)


def through_packed(net, x, sizes):
    packed = nn.utils.rnn.pack_padded_sequence(x, sizes, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(net(packed)[0])[0]


@model
def word_lm_train(s, fuse):
    embed, head = nn.Embedding(s.vocabulary, s.width), nn.Linear(s.width, s.vocabulary)
    net = nn.LSTM(s.width, s.width, 2, dropout=0.2)

    @fuse
    def word_loss(h, y):
        return functional.cross_entropy(head(h).flatten(0, 1), y.flatten())

    def forward(x, y):
        return word_loss(net(functional.dropout(embed(x), 0.2))[0], y)

    def batch(i):
        return words(s, i, s.steps, s.batch), words(s, i + 50, s.steps, s.batch)

    return [embed, net, head], forward, batch, lambda w: torch.optim.SGD(w, 0.1, fused=True), 5.0


def translator(s, fuse):
    n = s.width
    tables = [nn.Embedding(s.vocabulary, n) for _ in range(2)]
    encoder, cell, head = (
        nn.GRU(n, n, batch_first=True),
        nn.GRUCell(2 * n, n),
        nn.Linear(n, s.vocabulary),
    )
    key, query, score = (nn.Linear(n, size, bias=False) for size in (n, n, 1))

    def encode(source, sizes):
        memory = encoder(tables[0](source))[0]
        penalty = (torch.arange(source.shape[1]) >= sizes[:, None]) * -1e9
        return memory[torch.arange(len(sizes)), sizes - 1], memory, key(memory), penalty

    @fuse
    def attend(inputs, state, memory, keys, penalty):
        weights = (score((keys + query(state)[:, None]).tanh())[..., 0] + penalty).softmax(1)
        return cell(torch.cat([inputs, (weights[:, None] @ memory)[:, 0]], 1), state)

    def batch(i):
        sizes = lengths(s, i)
        return words(s, i, s.batch, sizes.max()), sizes

    return [*tables, encoder, cell, head, key, query, score], encode, attend, tables[1], head, batch


@model
def translate_train(s, fuse):
    modules, encode, attend, embed, head, source_batch = translator(s, fuse)

    @fuse
    def word_loss(h, y, real):
        return functional.cross_entropy(head(h), y, reduction="none") @ real / real.sum()

    def forward(source, sizes, x, y, real):
        (state, *context), outputs = encode(source, sizes), []
        for inputs in embed(x).unbind(1):
            state = attend(inputs, state, *context)
            outputs.append(state)
        return word_loss(torch.stack(outputs, 1).flatten(0, 1), y.flatten(), real.flatten())

    def batch(i):
        m = mask(lengths(s, i + 20)).astype("float32")
        return *source_batch(i), words(s, i, *m.shape), words(s, i + 9, *m.shape), m

    return modules, forward, batch, adam, None


@model
def translate_beam(s, fuse):
    modules, encode, attend, embed, head, batch = translator(s, fuse)
    ended = torch.full([s.vocabulary], -1e9).index_fill(0, torch.tensor([1]), 0)
    first_rows = torch.arange(s.batch)[:, None] * s.beam

    @fuse
    def extend(ids, state, scores):
        added = torch.where((ids == 1)[:, None], ended, head(state).log_softmax(1))
        return (scores.view(-1, 1) + added).view(s.batch, -1).topk(s.beam)

    def forward(source, sizes):
        state, *context = (v.repeat_interleave(s.beam, 0) for v in encode(source, sizes))
        ids, history = torch.zeros(s.batch * s.beam, dtype=torch.int64), []
        scores = torch.tensor([0] + [-1e9] * (s.beam - 1)).repeat(s.batch)
        for _ in range(s.steps):
            state = attend(embed(ids), state, *context)
            scores, best = extend(ids, state, scores)
            parents = (first_rows + best // s.vocabulary).flatten()
            ids = (best % s.vocabulary).flatten()
            state = state[parents]
            history.append((parents, ids))
        rows, path = torch.arange(len(ids)), []
        for parents, ids in reversed(history):
            path.append(ids[rows])
            rows = parents[rows]
        return torch.stack(path[::-1])

    return modules, forward, batch, None, None


@model
def generate(s, fuse):
    embed, head = nn.Embedding(s.vocabulary, s.width), nn.Linear(s.width, s.vocabulary)
    cell = nn.GRUCell(s.width, s.width)

    @fuse
    def advance(ids, state):
        state = cell(embed(ids), state)
        return head(state).argmax(1), state

    def forward(ids, state):
        chosen = []
        for _ in range(s.steps):
            ids, state = advance(ids, state)
            chosen.append(ids)
        return torch.stack(chosen)

    return (
        [embed, cell, head],
        forward,
        lambda i: (words(s, i, 1), reals(i, 1, s.width)),
        None,
        None,
    )


@model
def crf_train(s, fuse):
    embed, head = nn.Embedding(s.vocabulary, s.width), nn.Linear(2 * s.width, s.tags)
    net, moves = nn.GRU(s.width, s.width, bidirectional=True), nn.Linear(s.tags, s.tags, bias=False)

    @fuse
    def advance(alpha, factors, row, live):
        top = alpha.detach().amax(1, keepdim=True)
        return torch.where(live[:, None], ((alpha - top).exp() @ factors).log() + top + row, alpha)

    def forward(x, sizes, real):
        scores, y = head(through_packed(net, embed(x), sizes)), x % s.tags
        gold = (scores.gather(2, y[..., None])[..., 0] * real).sum()
        gold = gold + (moves.weight[y[:-1], y[1:]] * real[1:]).sum()
        (alpha, *rest), factors = scores.unbind(), moves.weight.exp()
        for row, live in zip(rest, real[1:], strict=True):
            alpha = advance(alpha, factors, row, live)
        return (alpha.logsumexp(1).sum() - gold) / s.batch

    def batch(i):
        sizes = lengths(s, i)
        return words(s, i, sizes.max(), s.batch), sizes, mask(sizes).T > 0

    return [embed, net, head, moves], forward, batch, adam, None


@model
def speech_train(s, fuse):
    """Padded, since that is several times faster in PyTorch than a packed batch."""
    net, head = nn.LSTM(s.features, s.width, 2, bidirectional=True), nn.Linear(2 * s.width, s.tags)

    def forward(x, sizes, labels):
        return functional.ctc_loss(head(net(x)[0]).log_softmax(2), labels, sizes, sizes // 6)

    def batch(i):
        n = lengths(s, i)
        return (
            reals(i, n.max(), s.batch, s.features),
            n,
            1 + np.arange((n // 6).sum()) % (s.tags - 1),
        )

    return [net, head], forward, batch, adam, None


@model
def forecast_train(s, fuse):
    net, head = nn.LSTM(s.features, s.width, 2), nn.Linear(s.width, s.horizon)
    return (
        [net, head],
        lambda x, y: functional.mse_loss(head(net(x)[0][-1]), y),
        lambda i: (reals(i, s.steps, s.batch, s.features), reals(i, s.batch, s.horizon)),
        lambda w: torch.optim.RMSprop(w, 1e-3),
        None,
    )


@model
def text_cnn_train(s, fuse):
    embed, head = nn.Embedding(s.vocabulary, s.width), nn.Linear(3 * s.filters, 4)
    convolutions = [nn.Conv1d(s.width, s.filters, size) for size in (3, 4, 5)]

    @fuse
    def forward(x, y):
        h = embed(x).transpose(1, 2)
        pooled = torch.cat([c(h).relu().max(2)[0] for c in convolutions], 1)
        return functional.cross_entropy(head(functional.dropout(pooled, 0.5)), y)

    return (
        [embed, head, *convolutions],
        forward,
        lambda i: (words(s, i, s.batch, s.steps), words(s, i, s.batch) % 4),
        lambda w: torch.optim.Adagrad(w, 0.01, fused=True),
        None,
    )


@model
def attention_train(s, fuse):
    embed, head = nn.Embedding(s.vocabulary, s.width), nn.Linear(s.width, 4)
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
    blocks = [
        nn.TransformerEncoderLayer(s.width, s.heads, 4 * s.width, **options) for _ in range(2)
    ]
    net = nn.Sequential(embed, *blocks)
    return (
        [net, head],
        fuse(lambda x, y: functional.cross_entropy(head(net(x).mean(1)), y)),
        lambda i: (words(s, i, s.batch, s.steps), words(s, i, s.batch) % 4),
        adam,
        None,
    )


@model
def stream_step(s, fuse):
    first, second = nn.GRUCell(s.features, s.width), nn.GRUCell(s.width, s.width)
    head = nn.Linear(s.width, s.features)

    @fuse
    def forward(x, a, b):
        a = first(x, a)
        b = second(a, b)
        return head(b).sigmoid(), a, b

    feed = reals(0, 1, s.features), reals(1, 1, s.width), reals(2, 1, s.width)
    return [first, second, head], forward, lambda i: feed, None, None
