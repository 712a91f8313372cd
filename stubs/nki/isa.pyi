from nkilib.sim.isa import *  # noqa: F403
