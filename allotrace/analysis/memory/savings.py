"""Changes that would free some of a moment's memory, each with the bytes at stake."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from allotrace.analysis.memory.moments import Moment
from allotrace.analysis.model.frame_traits import Doing
from allotrace.analysis.model.roles import Role
from allotrace.analysis.model.steps import Phase
from allotrace.analysis.model.tensors import sizes_in
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row

LEAST_SHARE: Final = 0.05
LEAST_CLASSES: Final = 1000
"""Logits with fewer columns than this are not worth splitting."""


class Saving(NamedTuple):
    bytes: int  # the most that it can free at this moment; the peak may then move to another
    change: str


def savings(moment: Moment) -> list[Saving]:
    """Largest first."""
    found = (saving for find in (_activations, _optimizer_temporaries, _logits, _gradients) for saving in find(moment))
    return sorted((saving for saving in found if saving.bytes > LEAST_SHARE * moment.bytes), reverse=True)


def _with_role(moment: Moment, *roles: Role) -> Rows:
    return np.compress(np.isin(moment.analysis.roles.role[moment.blocks], roles), moment.blocks)


def _size(moment: Moment, blocks: Rows) -> int:
    return int(moment.analysis.blocks.size[blocks].sum())


def _made_while(moment: Moment, blocks: Rows, doing: Doing) -> Rows:
    analysis = moment.analysis
    return np.compress(analysis.steps.doing[analysis.events.stack[analysis.blocks.alloc[blocks]]] & doing != 0, blocks)


def _activations(moment: Moment) -> Iterator[Saving]:
    analysis, blocks = moment.analysis, _with_role(moment, Role.ACTIVATIONS)
    meta, steps = analysis.trace.meta, analysis.steps
    is_whole_run = meta.complete and meta.from_start and not meta.ends_early and not analysis.failures.unrecovered
    if is_whole_run and not (steps.phase == Phase.BACKWARD).any():
        yield Saving(_size(moment, blocks), "Run the model under torch.no_grad(): backward never ran.")
        return
    blocks = np.setdiff1d(blocks, _made_while(moment, blocks, Doing.CHECKPOINT))
    layers: Counter[str] = Counter()
    for group in analysis.accounts.by_name(blocks, analysis.tensors.module.take(blocks)):
        if layer := re.match(r".*?\.\d+(?=\.|$)", group.name):
            layers[layer[0]] += group.bytes
    if len(layers) > 1:
        lists = list(dict.fromkeys(name.rpartition(".")[0] for name, _ in layers.most_common()))
        names = ", ".join(f"{name}.*" for name in lists[:4]) + (", …" if lists[4:] else "")
        frames = analysis.trace.stack(Row(analysis.blocks.alloc[blocks[len(blocks) // 2]]))
        is_transformers = any("/transformers/models/" in frame.file for frame in frames)
        how = "model.gradient_checkpointing_enable()" if is_transformers else "torch.utils.checkpoint"
        yield Saving(layers.total() - max(layers.values()), f"Checkpoint the {len(layers)} layers {names} ({how}).")
    elif not (steps.doing & Doing.CHECKPOINT).any() and len(blocks) > 1:
        yield Saving(_size(moment, blocks), "Checkpoint parts of the model (torch.utils.checkpoint).")
    else:
        yield Saving(_size(moment, blocks) // 2, "Halve the batch, and accumulate gradients over two.")


def _optimizer_temporaries(moment: Moment) -> Iterator[Saving]:
    blocks = _made_while(moment, _with_role(moment, Role.TEMPORARIES), Doing.OPTIMIZER)
    if len(blocks) > 2:  # one tensor at a time is as few as there can be
        yield Saving(
            _size(moment, blocks), "Give the optimizer fused=True, or foreach=False, to spare its temporaries."
        )


def _logits(moment: Moment) -> Iterator[Saving]:
    """The loss's own result gives their shape. They are the blocks with as many rows and columns, in any dtype."""
    shapes, blocks = moment.analysis.tensors.shape, _with_role(moment, Role.ACTIVATIONS, Role.TEMPORARIES, Role.OTHER)
    of_loss = {_matrix(shapes[block]) for block in _made_while(moment, blocks, Doing.CROSS_ENTROPY)}
    analysis = moment.analysis
    if moment.row >= 0 and analysis.steps.doing[analysis.events.stack[moment.row]] & Doing.CROSS_ENTROPY:
        of_loss.add(_matrix(analysis.tensors.request(moment.row)[0]))  # it may be the request that failed
    rows, classes = max(of_loss, key=math.prod, default=(0, 0))
    if classes >= LEAST_CLASSES:
        is_alike = np.array([_matrix(text) == (rows, classes) for text in shapes.texts])
        alike = np.compress(is_alike[shapes.codes[blocks]], blocks)
        change = (
            f"Compute the logits and the loss in chunks: {len(alike)} tensors of {rows:,} by {classes:,} are alive."
        )
        yield Saving(_size(moment, alike) if len(alike) > 1 else 0, change)


def _matrix(shape: str) -> tuple[int, int]:
    sizes = sizes_in(shape) or [0]
    return math.prod(sizes[:-1]), sizes[-1]


def _gradients(moment: Moment) -> Iterator[Saving]:
    """Only those of an earlier step: this step's may be accumulating."""
    steps, blocks = moment.analysis.steps, _with_role(moment, Role.GRADIENTS)
    row = np.array([moment.row])
    step = steps.step_at(row)[0]
    if steps.phase_at(row)[0] == Phase.FORWARD and (steps.phase[steps.step == step] == Phase.BACKWARD).sum() == 1:
        old = np.compress(steps.step_at(moment.analysis.blocks.alloc[blocks]) < step, blocks)
        yield Saving(_size(moment, old), "Call optimizer.zero_grad(set_to_none=True) before the forward pass.")
