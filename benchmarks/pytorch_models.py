"""PyTorch models with and without fluidc.torch, in alternating rounds.

python benchmarks/pytorch_models.py layers                  whole steps of small models
python benchmarks/pytorch_models.py cells                   `scan` against the Python loop
python benchmarks/pytorch_models.py tagger TRAIN TEST       accuracy and time, on CoNLL-U files
"""

import argparse
import collections
import functools
import statistics
import time

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import fluidc.torch
from fluidc.recipes.tagged_text import read_tagged

# The layer, its width and depth, whether it is bidirectional and packed, the batch and the steps.
MODELS = {
    "gru": (nn.GRU, 128, 1, False, False, 64, 32),
    "gru_packed": (nn.GRU, 128, 2, True, True, 32, 50),
    "gru_single": (nn.GRU, 128, 2, True, False, 1, 30),
    "lstm": (nn.LSTM, 256, 1, False, False, 64, 32),
    "lstm_packed": (nn.LSTM, 200, 1, True, True, 32, 50),
    "lstm_long": (nn.LSTM, 64, 2, False, False, 32, 168),
}


class Tagger(nn.Module):
    def __init__(self, kind, width, depth, both, packed, vocabulary=500, tags=17):
        super().__init__()
        self.embed, self.packed = nn.Embedding(vocabulary, width), packed
        self.layer = kind(width, width, depth, batch_first=True, bidirectional=both)
        self.head = nn.Linear(width * (1 + both), tags)

    def forward(self, words, lengths):
        if self.packed:
            return self.head(self.layer(packed(self.embed(words), lengths))[0].data)
        return self.head(self.layer(self.embed(words))[0]).flatten(0, 1)


def packed(padded, lengths):
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)


class NormalizedLSTM(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.of_input, self.of_state = (nn.Linear(width, 4 * width) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(n * width) for n in (4, 4, 1))

    def forward(self, x, state):
        gates = self.norms[0](self.of_input(x)) + self.norms[1](self.of_state(state[0]))
        write, forget, new, read = gates.chunk(4, 1)
        c = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
        return read.sigmoid() * self.norms[2](c).tanh(), c


class MinGRU(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.candidate = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, state):
        share = self.gate(x).sigmoid()
        return ((1 - share) * state[0] + share * self.candidate(x),)


def compare(name, make_step):
    """`make_step(is_accelerated, trains)` gives a function that takes one step."""
    cells = []
    for trains in (True, False):
        steps, best = [make_step(choice, trains) for choice in (False, True)], [[], []]
        with torch.set_grad_enabled(trains):
            for which in (0, 1) * 3:
                marks = [time.perf_counter()]
                while len(marks) < 6 or marks[-1] < marks[0] + 0.3:
                    steps[which]()
                    marks.append(time.perf_counter())
                best[which].append(statistics.median(map(float.__sub__, marks[2:], marks[1:])))
        plain, fast = (1e3 * min(times) for times in best)
        cells.append(f"{plain:.1f} | {fast:.1f} | **{plain / fast:.1f}x**")
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def layer_step(sizes, is_accelerated, trains):
    torch.manual_seed(0)
    *structure, batch, steps = sizes
    model = fluidc.torch.accelerate(Tagger(*structure)) if is_accelerated else Tagger(*structure)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    words, lengths = torch.randint(500, [batch, steps]), torch.randint(3, steps + 1, [batch])

    def step():
        logits = model(words, lengths)
        if trains:
            adam.zero_grad()
            nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 17).backward()
            adam.step()

    return step


def cell_step(kind, is_accelerated, trains):
    cell, x = kind(128), torch.randn(50, 32, 128)
    first = (torch.zeros(32, 128),) * (2 if kind is NormalizedLSTM else 1)

    def looped():
        outputs, state = [], first
        for frame in x:
            state = cell(frame, state)
            outputs.append(state[0])
        return torch.stack(outputs)

    def step():
        outputs = fluidc.torch.scan(cell, x, first)[0] if is_accelerated else looped()
        if trains:
            cell.zero_grad()
            outputs.sum().backward()

    return step


def train_tagger(train, test, is_accelerated):
    counts = collections.Counter(word.lower() for s in train for word in s.words)
    words = {word: n for n, word in enumerate((w for w, c in counts.items() if c > 1), 1)}
    tags = sorted({tag for s in train + test for tag in s.tags})

    def batches(sentences):
        for start in range(0, len(sentences), 32):
            group = sentences[start : start + 32]
            ids = [torch.tensor([words.get(word.lower(), 0) for word in s.words]) for s in group]
            labels = [torch.tensor([tags.index(tag) for tag in s.tags]) for s in group]
            lengths = torch.tensor(list(map(len, ids)))
            yield pad_sequence(ids, True), lengths, packed(pad_sequence(labels, True), lengths).data

    torch.manual_seed(0)
    model = Tagger(nn.GRU, 128, 2, True, True, len(words) + 1, len(tags))
    model = fluidc.torch.accelerate(model) if is_accelerated else model
    adam, start = torch.optim.Adam(model.parameters(), 3e-3, fused=True), time.perf_counter()
    for _ in range(2):
        for *inputs, labels in batches([train[i] for i in torch.randperm(len(train))]):
            adam.zero_grad()
            nn.functional.cross_entropy(model(*inputs), labels).backward()
            adam.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        right = torch.cat([model(*inputs).argmax(1) == labels for *inputs, labels in batches(test)])
    print(f"accelerated: {is_accelerated}, {right.float().mean():.2%} right, {seconds:.0f} s")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=["layers", "cells", "tagger"])
    parser.add_argument("files", nargs="*")
    args = parser.parse_args()
    if args.job == "tagger":
        for is_accelerated in (False, True):
            train_tagger(*map(read_tagged, args.files), is_accelerated)
    elif args.job == "cells":
        for kind in (NormalizedLSTM, MinGRU):
            compare(kind.__name__, functools.partial(cell_step, kind))
    else:
        for name, sizes in MODELS.items():
            compare(name, functools.partial(layer_step, sizes))


if __name__ == "__main__":
    main()
