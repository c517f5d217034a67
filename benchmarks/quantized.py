"""What 8-bit weights cost and gain on real models: quality, time and size, in float32 and int8.

python benchmarks/quantized.py tagger DIR TEST.conllu     DIR is from `fluidc train tagger`
python benchmarks/quantized.py lm DIR [TEXT]              DIR is from `fluidc train lm [TEXT]`
python benchmarks/quantized.py lac TEXT.conllu            needs lac==2.1.2
"""

import argparse
import itertools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import fluidc as fluid
from fluidc.recipes.language_model import Text
from fluidc.recipes.loading import load_model
from fluidc.recipes.tagged_text import read_tagged


def served(record_folder, folder):
    """A recipe's model whose `infer` runs the inference model in `folder`."""
    model, scope, exe = load_model(record_folder), fluid.Scope(), fluid.Executor()
    with fluid.scope_guard(scope):
        program, feeds, targets = fluid.io.load_inference_model(folder, exe)

    def infer(feed, fetches):
        given = {name: feed[name] for name in feeds}
        found = list(
            map(np.array, exe.run(program, given, targets, scope=scope, return_numpy=False))
        )
        if "targets" in feed:
            picked = np.take_along_axis(found[0], feed["targets"].clip(0), 2)
            found[0] = (np.log(np.exp(found[0]).sum(2, keepdims=True)) - picked) * (
                feed["targets"] >= 0
            )
        return found

    model.infer = infer
    return model


def tagger(args, folder):
    sentences, model = read_tagged(args.file), served(args.folder, folder)
    labels = np.concatenate([sentence.tags for sentence in sentences])
    words = [sentence.words for sentence in sentences]
    return lambda: f"{np.mean(labels == [*itertools.chain(*model.tag(words))]):.2%} right"


def lm(args, folder):
    model = served(args.folder, folder)
    path = args.file if len(args.paths) > 1 else None
    text = Text(argparse.Namespace(text=path, encoding=None), model.settings)
    if text.vocabulary != model.vocabulary:
        raise SystemExit(f"{args.folder} was trained on another text; name that after it")
    return lambda: f"{text.evaluate(model)['valid_bits_per_char']:.4f} bits a character"


def lac(args, folder):
    from LAC import LAC

    whole = shutil.copytree(
        args.folder.parent, Path(args.work, str(len(args.spans))), ignore=lambda *_: ["model"]
    )
    (whole / "model").symlink_to(folder)
    model, texts = (
        LAC(model_path=str(whole)),
        ["".join(s.words) for s in read_tagged(args.file)],
    )

    def tagged_spans():
        return {
            (number, end, word, tag)
            for number, (words, tags) in enumerate(map(model.run, texts))
            for end, word, tag in zip(
                itertools.accumulate(map(len, words)), words, tags, strict=True
            )
        }

    args.spans.append(tagged_spans())
    return lambda: f"{len(tagged_spans() & args.spans[0]) / len(args.spans[0]):.2%} as in float32"


def megabytes(folder):
    files = (f for f in Path(folder).rglob("*") if f.is_file() and f.name not in ("last", "best"))
    return sum(f.stat().st_size for f in files if f.suffix not in (".json", ".png")) / 1e6


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", choices=["tagger", "lm", "lac"])
    parser.add_argument("paths", nargs="+", type=Path)
    args = parser.parse_args()
    args.folder, args.file, args.spans = args.paths[0], str(args.paths[-1]), []
    if args.model == "lac":
        fluid.install_as_paddle()
        import LAC

        args.folder = Path(LAC.__file__).parent / "lac_model" / "model"
    with tempfile.TemporaryDirectory() as args.work:
        folders = {"float32": args.folder, "int8": Path(args.work, "int8")}
        fluid.io.quantize_model(*folders.values())
        runs = {name: globals()[args.model](args, folder) for name, folder in folders.items()}
        best = dict.fromkeys(runs, (np.inf, ""))
        for name in [*runs] * 4:
            start = time.perf_counter()
            score = runs[name]()
            best[name] = min(best[name], (time.perf_counter() - start, score))
        for name, (seconds, score) in best.items():
            print(f"{name:8}{score}, {1e3 * seconds:.0f} ms, {megabytes(folders[name]):.1f} MB")


if __name__ == "__main__":
    main()
