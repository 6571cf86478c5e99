"""Makes the soak's weights, and checks all that comes back against what was published."""

import hashlib
import struct

import numpy as np
import synthetic
from lab import LabError

# In the order of their names, which is how followers and exports lay them out.
SHAPES = {"embedding": (300, 256), "norm": (256,), "projection": (256, 256)}
ELEMENTS = sum(map(synthetic.size_of, SHAPES.values())) // synthetic.ELEMENT_BYTES
# The share of steps that change nearly everything, and so take several pieces, and that go back.
DENSE_STEPS, ROLLBACKS = 0.02, 0.005
DENSE_DEVIATION = 1e-3


def hash_of_file(path):
    data = path.read_bytes()
    return hashlib.sha256(data[8 + struct.unpack_from("<Q", data)[0] :]).hexdigest()


class Record:
    """A step's weights are known by their SHA-256, which Sparrow has no part in."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.masters = self.first_masters = self.noise(synthetic.WEIGHT_DEVIATION)
        self.hash_of_step = []
        self.step_of_version = {}
        self.acknowledged = -1
        self.checked = 0

    def noise(self, deviation):
        return deviation * self.random.standard_normal(ELEMENTS, dtype=np.float32)

    def write_next_step(self, path):
        kind = self.random.random()
        if kind < ROLLBACKS:
            self.masters = self.first_masters
        else:
            dense = kind < ROLLBACKS + DENSE_STEPS
            step = self.noise(DENSE_DEVIATION if dense else synthetic.STEP_DEVIATION)
            self.masters = self.masters + step
        weights = synthetic.round_to_bf16(self.masters)
        path.unlink(missing_ok=True)
        path.write_bytes(synthetic.shard_header(SHAPES) + weights.tobytes())
        self.hash_of_step.append(hashlib.sha256(weights).hexdigest())
        return len(self.hash_of_step) - 1

    def note_version(self, who, version, step):
        """A number, once anyone has seen it, means those weights for good."""
        known = self.step_of_version.setdefault(version, step)
        if known != step:
            raise LabError(f"{who} has step {step} as version {version}, which was step {known}")

    def note_newest(self, report):
        """Takes a publisher's word on the hub's newest version."""
        if report["version"] < self.acknowledged:
            raise LabError(f"the hub went back from {self.acknowledged} to {report['version']}")
        self.acknowledged = report["version"]
        self.note_version("the publisher", report["version"], report["step"])

    def check_weights(self, who, version, sha256):
        if sha256 != self.hash_of_step[self.step_of_version[version]]:
            raise LabError(f"{who} has the wrong weights as version {version}")
        self.checked += 1
