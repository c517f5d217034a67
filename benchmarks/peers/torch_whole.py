"""The whole models on PyTorch, eager or compiled.

A builder returns the step. It applies `fuse` to what is worth compiling: all that lies outside the
built-in recurrent layers, but only the step of a Python loop, which would be unrolled anew for each
length.
"""

import torch
import weights
from agreement import batch_major, with_layout
from torch import nn
from torch.nn import functional
from whole_sizes import FILTER_SIZES, TEXT_CLASSES, batches, mask

from peers.torch_parts import (
    adam,
    both_ways,
    embedding,
    filled,
    inference_step,
    linear,
    recurrent,
    tensors,
    trained,
    training_step,
)

MODELS = {}
# These are little but nn.LSTM, which torch.compile leaves as it is.
EAGER_ONLY = ("speech_train", "forecast_train")


def model(build):
    MODELS[build.__name__] = build
    return build


def torch_step(s, threads, fuse=lambda function: function):
    torch.set_num_threads(threads)
    return MODELS[s.model](s, fuse) if s.model in MODELS else None


def compiled_step(s, threads):
    return None if s.model in EAGER_ONLY else torch_step(s, threads, torch.compile)


def as_given(s):
    return [tensors(*batch.values()) for batch in batches(s)]


def padded(rows, sizes):
    """Time-major."""
    return nn.utils.rnn.pad_sequence(torch.from_numpy(rows).split(sizes.tolist()))


def through_packed(net, x, sizes):
    packed = nn.utils.rnn.pack_padded_sequence(x, sizes, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(net(packed)[0])[0]


@model
def word_lm_train(s, fuse):
    embed, head = embedding("table", s.vocabulary, s.width), linear("head", s.width, s.vocabulary)
    net = recurrent(nn.LSTM(s.width, s.width, 2, dropout=s.dropout), "lstm.0", "lstm.1")

    @fuse
    def word_loss(h, y):
        return functional.cross_entropy(head(h).flatten(0, 1), y.flatten())

    def loss(x, y):
        return word_loss(net(functional.dropout(embed(x), s.dropout))[0], y)

    data = [tensors(batch["x"].T, batch["y"].T) for batch in batches(s)]
    sgd = torch.optim.SGD(trained([embed, net, head]), 0.1, fused=True)
    return training_step(loss, data, sgd, largest_norm=5.0)


def translator(s, fuse):
    n = s.width
    tables = [embedding(name, s.vocabulary, n) for name in ("table", "target_table")]
    encoder = recurrent(nn.GRU(n, n, batch_first=True), "encoder")
    cell, head = recurrent(nn.GRUCell(2 * n, n), "decoder"), linear("head", n, s.vocabulary)
    key, query = linear("key", n, n, bias=False), linear("query", n, n, bias=False)
    score = linear("score", n, 1, bias=False)

    def encode(source, sizes):
        memory = encoder(tables[0](source))[0]
        penalty = (torch.arange(source.shape[1]) >= sizes[:, None]) * -1e9
        return memory[torch.arange(len(sizes)), sizes - 1], memory, key(memory), penalty

    @fuse
    def attend(inputs, state, memory, keys, penalty):
        shares = (score((keys + query(state)[:, None]).tanh())[..., 0] + penalty).softmax(1)
        return cell(torch.cat([inputs, (shares[:, None] @ memory)[:, 0]], 1), state)

    return [*tables, encoder, cell, head, key, query, score], encode, attend, tables[1], head


@model
def translate_train(s, fuse):
    modules, encode, attend, embed, head = translator(s, fuse)

    @fuse
    def word_loss(h, y, real):
        return functional.cross_entropy(head(h), y, reduction="none") @ real / real.sum()

    def loss(source, sizes, x, y, real):
        (state, *context), outputs = encode(source, sizes), []
        for inputs in embed(x).unbind(1):
            state = attend(inputs, state, *context)
            outputs.append(state)
        return word_loss(torch.stack(outputs, 1).flatten(0, 1), y.flatten(), real.flatten())

    return training_step(loss, as_given(s), adam(modules, s.epsilon))


@model
def translate_beam(s, fuse):
    _, encode, attend, embed, head = translator(s, fuse)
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
        return torch.stack(path[::-1]).view(s.steps, s.batch, s.beam)

    return with_layout(inference_step(forward, as_given(s)), batch_major)


@model
def generate(s, fuse):
    embed, head = embedding("table", s.vocabulary, s.width), linear("head", s.width, s.vocabulary)
    cell = recurrent(nn.GRUCell(s.width, s.width), "gru")

    @fuse
    def advance(ids, state):
        state = cell(embed(ids), state)
        return head(state).argmax(1), state

    def forward(ids, state):
        chosen = []
        for _ in range(s.steps):
            ids, state = advance(ids, state)
            chosen.append(ids)
        return torch.stack(chosen, 1)

    return inference_step(forward, as_given(s))


@model
def crf_train(s, fuse):
    embed, head = embedding("table", s.vocabulary, s.width), linear("head", 2 * s.width, s.tags)
    net = recurrent(nn.GRU(s.width, s.width, bidirectional=True), *both_ways("gru", 1))
    rows = torch.from_numpy(weights.weight("transitions", s.tags + 2, s.tags))
    crf = nn.ParameterList([rows[0], rows[1], rows[2:]])
    start, end, moves = crf

    @fuse
    def advance(alpha, factors, row, live):
        top = alpha.detach().amax(1, keepdim=True)
        return torch.where(live[:, None], ((alpha - top).exp() @ factors).log() + top + row, alpha)

    def loss(x, y, sizes, real):
        scores = head(through_packed(net, embed(x), sizes))
        gold = (scores.gather(2, y[..., None])[..., 0] * real).sum()
        gold = gold + (moves[y[:-1], y[1:]] * real[1:]).sum()
        gold = gold + (start[y[0]] + end[y[sizes - 1, torch.arange(s.batch)]]).sum()
        first, *rest = scores.unbind()
        alpha, factors = first + start, moves.exp()
        for row, live in zip(rest, real[1:], strict=True):
            alpha = advance(alpha, factors, row, live)
        return ((alpha + end).logsumexp(1).sum() - gold) / s.batch

    def arranged(x, y, sizes):
        return padded(x[:, 0], sizes), padded(y[:, 0], sizes), *tensors(sizes, mask(sizes).T)

    data = [arranged(**batch) for batch in batches(s)]
    return training_step(loss, data, adam([embed, net, head, crf], s.epsilon))


@model
def speech_train(s, fuse):
    """Padded, since that is several times faster in PyTorch than a packed batch."""
    net = nn.LSTM(s.features, s.width, 2, bidirectional=True)
    recurrent(net, *both_ways("lstm", 2), lstm=weights.dynamic_lstm)
    head = linear("head", 2 * s.width, s.tags)

    def loss(x, labels, sizes, label_sizes):
        scores = head(net(x)[0]).log_softmax(2)
        return functional.ctc_loss(scores, labels, sizes, label_sizes, reduction="sum") / s.batch

    def arranged(x, y, sizes, label_sizes):
        return padded(x, sizes), *tensors(y[:, 0], sizes, label_sizes)

    data = [arranged(**batch) for batch in batches(s)]
    return training_step(loss, data, adam([net, head], s.epsilon))


@model
def forecast_train(s, fuse):
    net = recurrent(nn.LSTM(s.features, s.width, 2), "lstm.0", "lstm.1")
    head = linear("head", s.width, s.horizon)
    return training_step(
        lambda x, y: functional.mse_loss(head(net(x)[0][-1]), y),
        [tensors(batch["x"].swapaxes(0, 1), batch["y"]) for batch in batches(s)],
        torch.optim.RMSprop(trained([net, head]), 1e-3, alpha=0.95, eps=s.epsilon),
    )


@model
def text_cnn_train(s, fuse):
    embed = embedding("table", s.vocabulary, s.width)
    head, convolutions = linear("head", len(FILTER_SIZES) * s.filters, TEXT_CLASSES), []
    for size in FILTER_SIZES:
        w, b = weights.convolution(f"filters.{size}", s.filters, size, s.width)
        convolutions.append(filled(nn.Conv1d(s.width, s.filters, size), [w.swapaxes(1, 2), b]))

    @fuse
    def loss(x, y):
        h = embed(x).transpose(1, 2)
        pooled = torch.cat([c(h).relu().max(2)[0] for c in convolutions], 1)
        return functional.cross_entropy(head(functional.dropout(pooled, s.dropout)), y[:, 0])

    parameters = trained([embed, head, *convolutions])
    adagrad = torch.optim.Adagrad(parameters, 0.01, eps=s.epsilon, fused=True)
    return training_step(loss, as_given(s), adagrad)


def attention_block(s, name):
    arrays = [array.T for pair in weights.attention_block(name, s.width) for array in pair]
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
    return filled(nn.TransformerEncoderLayer(s.width, s.heads, 4 * s.width, **options), arrays)


@model
def attention_train(s, fuse):
    blocks = [attention_block(s, f"block.{i}") for i in range(2)]
    net = nn.Sequential(embedding("table", s.vocabulary, s.width), *blocks)
    head = linear("head", s.width, TEXT_CLASSES)
    loss = fuse(lambda x, y: functional.cross_entropy(head(net(x).mean(1)), y[:, 0]))
    return training_step(loss, as_given(s), adam([net, head], s.epsilon))


@model
def stream_step(s, fuse):
    first = recurrent(nn.GRUCell(s.features, s.width), "gru.a")
    second = recurrent(nn.GRUCell(s.width, s.width), "gru.b")
    head = linear("head", s.width, s.features)

    @fuse
    def forward(x, a, b):
        a = first(x, a)
        b = second(a, b)
        return head(b).sigmoid(), a, b

    return inference_step(forward, as_given(s))
