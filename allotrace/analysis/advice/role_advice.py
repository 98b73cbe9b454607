"""What the blocks of a finding are, who holds them, and what would free them, as lines of its details."""

from typing import Final

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.moments import Moment
from allotrace.analysis.memory.savings import savings
from allotrace.analysis.model.holders import Holding
from allotrace.analysis.model.roles import Role
from allotrace.terminal import plural
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.units import format_bytes

LISTED: Final = 3
LEAST_SHARE: Final = 0.05


def held_by(holding: Holding) -> str:
    return f"{format_bytes(holding.bytes)} in {plural(len(holding.blocks), 'block')} is held by {holding}"


def holder_details(analysis: Analysis, blocks: Rows, row: Row) -> list[str]:
    least = LEAST_SHARE * analysis.blocks.size[blocks].sum()
    lines = [held_by(holding) for holding in analysis.holders.of(blocks, row)[:LISTED] if holding.bytes >= least]
    if not lines and analysis.holders.ran_out_of_time(row):
        return ["The search for their holders ran out of time. ALLOTRACE_HOLDERS=10 gives it ten seconds."]
    return lines


def failure_details(analysis: Analysis, row: Row, device: int) -> list[str]:
    """For a request that failed."""
    moment, (shape, module) = Moment(analysis, row, device), analysis.tensors.request(row)
    asked = " ".join(filter(None, [shape and f"for {shape}", module and f"in {module}"]))
    lines = [f"asked {', '.join(filter(None, [asked, moment.when]))}"] if asked or moment.when else []
    if analysis.roles.say_much(moment.blocks):
        sizes = sorted(moment.by_role.items(), key=lambda pair: -pair[1])
        lines.append("live by role: " + ", ".join(f"{format_bytes(size)} {role}" for role, size in sizes if size))
    # That a model holds its weights, and an optimizer its state, needs no saying.
    is_plain = analysis.roles.role[moment.blocks] <= Role.OPTIMIZER
    lines += holder_details(analysis, moment.blocks[~is_plain], row)
    return lines + [f"to free up to {format_bytes(size)}: {change}" for size, change in savings(moment)]
