"""What is known about one published set of weights."""

from dataclasses import dataclass

from sparrowrl._binding import abi


@dataclass(frozen=True, kw_only=True)
class Version:
    """`number` only grows, from 0. `step` is the trainer's own label. Digests are in hex."""

    number: int
    step: int
    digest: str
    elements: int
    changed: int
    dense_bytes: int
    delta_bytes: int


def read_version(version: abi.spw_version) -> Version:
    return Version(
        number=version.number,
        step=version.step,
        digest=bytes(version.digest).hex(),
        elements=version.elements,
        changed=version.changed,
        dense_bytes=version.dense_bytes,
        delta_bytes=version.delta_bytes,
    )
