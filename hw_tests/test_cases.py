"""Every test in ``cases``, with the SDK's back ends behind the ``launcher`` fixture."""

from hw_tests.cases import collect

globals().update(collect())
