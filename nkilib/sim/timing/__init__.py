"""The timing model: a pure function of an instruction trace and a table of chip constants."""

from nkilib.sim.timing.chips import Chip, get_chip
from nkilib.sim.timing.export import perfetto_trace, timeline_svg
from nkilib.sim.timing.model import Profile, profile, profile_timing_only, replay
from nkilib.sim.timing.summary import report

__all__ = [
    "Chip",
    "Profile",
    "get_chip",
    "perfetto_trace",
    "profile",
    "profile_timing_only",
    "replay",
    "report",
    "timeline_svg",
]
