"""Random chains of moves and arithmetic against onnxruntime, which test what the importer cancels,
moves and folds. The tests take a share of the seeds. For any range of them:

    PYTHONPATH=tests:tests/onnx python tests/onnx/test_onnx_random_graphs.py 0 1000
"""

import random
import sys

import pytest
from onnx_models import compared, floats, model_of

# The sizes of the input's open axes. The third call on has named sizes.
CALLS = [(3, 5), (1, 1), (4, 7), (6, 5), (2, 2)]


class RandomGraph:
    """A shape has numbers, and a string for each size that changes. Equal strings are equal."""

    def __init__(self, seed):
        self.random, self.lines, self.weights = random.Random(seed), [], {}
        self.shapes = {"x": ["n", 4, "t"]}
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(14):
            x = self.random.choice(list(self.shapes)[-3:])
            self.random.choice(moves)(x, self.shapes[x], self.random.randrange(len(self.shapes[x])))

    def model(self):
        names = list(self.shapes)[1:]
        outputs = ", ".join(
            f"float[] {name}" for name in sorted({*names[-2:], self.random.choice(names)})
        )
        text = f"(float[n, 4, t] x) => ({outputs}) {{ {' '.join(self.lines)} }}"
        return model_of(text, **self.weights)

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def node(self, call, *inputs, shape=None):
        names = [x if type(x) is str else self.constant(x) for x in inputs]
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {call}({', '.join(names)})")
        if shape:
            self.shapes[name] = list(shape)
        return name

    def resized(self, shape, axis, size=None):
        return [*shape[:axis], size or f"s{len(self.lines)}", *shape[axis + 1 :]]

    def add_transpose(self, x, shape, axis):
        order = self.random.sample(range(len(shape)), len(shape))
        self.node(f"Transpose<perm={order}>", x, shape=[shape[each] for each in order])

    def add_axis(self, x, shape, axis):
        if shape[axis] == 1 and len(shape) > 1:
            self.node("Squeeze", x, [axis - len(shape)], shape=shape[:axis] + shape[axis + 1 :])
        elif len(shape) < 5:
            self.node("Unsqueeze", x, [axis], shape=[*shape[:axis], 1, *shape[axis:]])

    def add_merge(self, x, shape, axis):
        if axis + 1 < len(shape):
            order = [*range(axis), *range(axis + 2, len(shape))]
            kept = [self.node("Gather", self.node("Shape", x), [each]) for each in order]
            target = self.node("Concat<axis=0>", *kept[:axis], [-1], *kept[axis:])
            a, b = shape[axis : axis + 2]
            size = a * b if type(a) is type(b) is int else None
            self.node(
                "Reshape",
                x,
                target,
                shape=self.resized(shape[:axis] + shape[axis + 1 :], axis, size),
            )

    def add_slice(self, x, shape, axis):
        start, end, step = self.random.choice(
            [(-1, -(2**62), -1), (0, 2**62, 2), (-2, 99, 1), (0, 2, 1), (99, -99, -2), (-1, 99, 1)]
        )
        size = len(range(shape[axis])[start:end:step]) if type(shape[axis]) is int else None
        size = shape[axis] if step == -1 else size
        self.node("Slice", x, [start], [end], [axis], [step], shape=self.resized(shape, axis, size))

    def add_gather(self, x, shape, axis):
        length = shape[axis] if type(shape[axis]) is int else 1
        index = [self.random.randrange(-length, length) for _ in range(self.random.randint(1, 4))]
        self.node(f"Gather<axis={axis}>", x, index, shape=self.resized(shape, axis, len(index)))

    def add_concat(self, x, shape, axis):
        other = self.random.choice([name for name, own in self.shapes.items() if own == shape])
        size = 2 * shape[axis] if type(shape[axis]) is int else None
        self.node(f"Concat<axis={axis}>", x, other, shape=self.resized(shape, axis, size))

    def add_pad(self, x, shape, axis):
        pads = [0] * 2 * len(shape)
        pads[axis], pads[axis + len(shape)] = 2, self.random.choice([1, 0])
        size = shape[axis] + sum(pads) if type(shape[axis]) is int else None
        mode = self.random.choice(["constant", "edge"])
        self.node(f'Pad<mode="{mode}">', x, pads, shape=self.resized(shape, axis, size))

    def add_scatter(self, x, shape, axis):
        if type(shape[0]) is int:
            rows = self.node("Neg", self.node("Gather", x, [-1]))
            self.node("ScatterND", x, [[self.random.randrange(shape[0])]], rows, shape=shape)

    def add_activation(self, x, shape, axis):
        kinds = ["Tanh", "Relu", "Sigmoid", f"Softmax<axis={axis}>"]
        self.node(self.random.choice(kinds), x, shape=shape)

    def add_constant(self, x, shape, axis):
        own = [shape[axis] if type(shape[axis]) is int else 1] + [1] * (len(shape) - 1 - axis)
        operands = self.random.sample([x, self.random.choice([tuple(own), ()])], 2)
        self.node(self.random.choice(["Add", "Mul", "Sub"]), *operands, shape=shape)

    def add_arithmetic(self, x, shape, axis):
        others = [name for name, own in self.shapes.items() if own == shape]
        others += [self.node(f"ReduceMean<axes=[{axis}]>", x), self.node("Sigmoid", x)]
        self.node(self.random.choice(["Add", "Mul"]), self.random.choice(others), x, shape=shape)

    def add_product(self, x, shape, axis):
        if type(shape[-1]) is int:
            y = self.node("MatMul", x, (shape[-1], 4), shape=[*shape[:-1], 4])
            self.add_constant(y, self.shapes[y], axis)

    def add_convolution(self, x, shape, axis):
        if len(shape) in (3, 4) and type(shape[1]) is int:
            count, taps = len(shape) - 2, self.random.choice([1, 3])
            weight, own = (4, shape[1], *[taps] * count), [shape[0], 4, *shape[2:]]
            y = self.node(f"Conv<pads={[taps // 2] * 2 * count}>", x, weight, (4,), shape=own)
            self.add_constant(y, own, axis)


def check(seed):
    feeds = [{"x": floats(n, 4, t)} for n, t in CALLS]
    compared(RandomGraph(seed).model(), *feeds, tolerance=2e-4)


@pytest.mark.parametrize("seed", range(15))
def test_random_graphs_agree_with_onnxruntime(seed):
    check(seed)


if __name__ == "__main__":
    seeds, failures = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    print(f"{len(seeds) - failures} passed, {failures} failed")
    sys.exit(bool(failures))
