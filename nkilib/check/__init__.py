"""Checks kernels against the Python and the API that a version of NKI takes, from source alone."""

import os

from nkilib._backend.nki_versions import get_nki_version
from nkilib.check.findings import Finding, Report
from nkilib.check.kernels import find_kernels
from nkilib.check.names import Definition, Names
from nkilib.check.sources import OUR_PACKAGE, Sources
from nkilib.check.walker import Walker
from nkilib.errors import ConfigError

__all__ = ["Finding", "Report", "check"]

_OUR_KERNELS = (OUR_PACKAGE / "kernels", OUR_PACKAGE / "experimental")


def check(*places: str | os.PathLike[str], nki: str | None = None) -> Report:
    """Check every kernel in these files, folders or modules; with none, this package's own.

    `nki` is "0.5", "0.6" or "0.7". None means NKILIB_NKI_VERSION, else the installed SDK's
    version, else 0.6.

    Raises `ConfigError` for a place that is missing, is not valid Python or holds no kernel.
    """
    version = get_nki_version(nki)
    sources = Sources()
    names = Names(sources, version)
    walker = Walker(names)
    wanted = [os.fspath(place) for place in places or _OUR_KERNELS]
    kernels: dict[Definition, None] = {}
    for place in wanted:
        for source in sources.named(place):
            found, breaches = find_kernels(names, names.module_scope(source))
            kernels.update(dict.fromkeys(found))
            for scope, node, breach in breaches:
                walker.report(scope, node, [breach])
    if not kernels:
        raise ConfigError(
            f"no kernel found in {', '.join(wanted)}; "
            "a kernel is a function under @nki.jit or passed to nki.jit()"
        )
    walker.walk(kernels)
    return Report(
        findings=tuple(sorted(walker.findings)),
        kernels=tuple(kernel.node.name for kernel in kernels),
        function_count=len(walker.functions),
        nki=str(version),
    )
