"""The plug-ins rely on the hosts' internals, which change between releases."""

from ...errors import BackendError

_SUPPORTED = {"vLLM": ">=0.35.0,<0.37", "SGLang": "~=1.0.1"}


def require_supported(host: str, version: str, way_out: str) -> None:
    from packaging.specifiers import SpecifierSet  # both hosts bring it

    if not SpecifierSet(_SUPPORTED[host]).contains(version, prereleases=True):
        raise BackendError(
            f"opweave supports {host} {_SUPPORTED[host]}, and this is {host} {version}. "
            f"Install a supported version, or {way_out}"
        )
