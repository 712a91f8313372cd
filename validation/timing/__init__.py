"""Kernels with published device times, for checking the timing model. See docs/timing-model.md."""

from nkilib.sim import install

install()  # the kernels here are only ever traced, so `import nki` must find the simulator
