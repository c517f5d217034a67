"""The part of a Trainer's program that predicts. With it, a run's folder can be served."""

from collections.abc import Sequence
from pathlib import Path

from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.inference import Model, model_files, read_program
from fluidc.fluid_api.io.program_checks import marked_names
from fluidc.fluid_api.io.pruning import pruned_for_inference
from fluidc.fluid_api.io.snapshots import Snapshot, read_folder
from fluidc.fluid_api.io.tensor_files import TensorReader
from fluidc.fluid_api.io.variables import get_program_persistable_vars
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.dependencies import reads_and_writes
from fluidc.fluid_api.programs.program import Program
from fluidc.trainer.folder import BEST, LAST, read_record
from fluidc.trainer.stored import verify_files

PREDICTIONS = "training.model"


def outputs_before(loss: str, program: Program) -> list[str]:
    """What the loss compares with labels, which are the inputs that no weight is applied to.

    There are none if the labels meet weights too, as in a CRF, or if there are no labels.
    """
    block = pruned_for_inference(program, [], [loss]).global_block()
    # For each variable, the inputs that it depends on; and the variables that depend on weights.
    inputs = {name: {name} for name, variable in block.vars.items() if variable.is_data}
    learnt = {parameter.name for parameter in program.all_parameters() if parameter.trainable}
    features: set[str] = set()
    uses = []
    for reads, writes in map(reads_and_writes, block.ops):
        own = {source for name in reads for source in inputs.get(name, ())}
        fed = [name for name in reads if inputs.get(name) and block.var(name).shape != (1,)]
        if fed and any(name in learnt and not inputs.get(name) for name in reads):
            features |= own
        if not learnt.isdisjoint(reads):
            learnt.update(writes)
        inputs |= dict.fromkeys(writes, own)
        uses.append((fed, own))
    compared = (name for fed, own in uses if own - features for name in fed)
    return [name for name in dict.fromkeys(compared) if name in learnt and inputs[name] <= features]


def program_writer(outputs: Sequence[str], feeds: Sequence[str], program: Program) -> Writer | None:
    """For the program of an inference model, with those of `feeds` that the outputs need."""
    needed = pruned_for_inference(program, [], outputs).global_block()
    targets = [program.global_block().var(name) for name in outputs]
    with unique_name.guard():
        files, _ = model_files(list(filter(needed.has_var, feeds)), targets, program)
    return files["__model__"]


def read_predictions(folder: Path) -> Model:
    """A run's inference model, with the weights of its best epoch, or else of its last."""

    def read(files: Snapshot) -> Model:
        record = read_record(files)
        if not files.has(PREDICTIONS):
            raise ValueError(
                f"'{folder}' does not say what its model predicts, as it would with Trainer's "
                "outputs=[...]. Call trainer.load on it, and then fluid.io.save_inference_model"
            )
        program = read_program(files, PREDICTIONS).program
        verify_files(files, [checkpoint := BEST if record.best_epoch else LAST], record.files)
        with files.open(checkpoint) as file:
            reader = TensorReader(file)
            stored = {name: reader.read() for name in record.variables}
        names = [variable.name for variable in get_program_persistable_vars(program)]
        if not stored.keys() >= set(names):
            raise ValueError(f"'{folder / PREDICTIONS}' is that of another model")
        feeds, targets = marked_names(program, "feed"), marked_names(program, "fetch")
        return Model(program, feeds, targets, {name: stored[name] for name in names})

    return read_folder(folder, read)
