"""What `top` shows of one process."""

from dataclasses import dataclass, field
from typing import NamedTuple

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding
from allotrace.analysis.memory.moments import Moment
from allotrace.live.growth import Rise
from allotrace.trace.ids import Row

Share = tuple[str, int, int]
"""A name, its bytes and its number of blocks."""


class DeviceStatus(NamedTuple):
    device: int
    live: int
    reserved: int
    peak: int
    room: int  # what the process holds of the card or could still take; 0 when unknown
    roles: list[Share]
    sites: list[Share]
    when: str  # as `in backward of step 3`
    rise: Rise | None = None

    @property
    def seconds_to_full(self) -> float | None:
        """Until the most that is live fills the room. A pool's waste can only make it sooner."""
        if not self.rise or not self.room:
            return None
        return max(self.room - self.rise.highest, 0) / self.rise.bytes_a_second


@dataclass(frozen=True)
class Status:
    name: str
    is_running: bool = False
    events: int = 0
    devices: list[DeviceStatus] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    problem: str = ""  # why it cannot be read
    is_at_peak: bool = False  # roles and sites are those of its peak, and not of now


def device_status(analysis: Analysis, device: int, room: int, *, at_peak: bool) -> DeviceStatus:
    live = analysis.accounts.live(device)
    moment = Moment(analysis, live.peak_row if at_peak else Row(len(analysis.events) - 1), device)
    roles, sites = ([(each.name, each.bytes, len(each.blocks)) for each in moment.by(key)] for key in ("role", "site"))
    roles = roles if analysis.roles.say_much(moment.blocks) else []
    reserved = analysis.accounts.reserved(device).final
    return DeviceStatus(device, live.final, reserved, live.peak, room, roles, sites, moment.when)
