"""Describes the host, and fails if no part could run on it."""

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

from report import note, table

import command

PACKAGES = ["torch", "transformers", "peft", "safetensors", "pytest"]


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return [
        ("System", platform.platform()),
        ("Processor", processor[1] if processor else platform.machine()),
        ("Cores", len(os.sched_getaffinity(0))),
        ("RAM", f"{memory / 1e9:.0f} GB"),
        ("Free for scratch", f"{shutil.disk_usage('.').free / 1e9:.0f} GB"),
        ("Python", platform.python_version()),
        ("Sparrow", command.run("--version").stdout.strip()),
        *((name, metadata.version(name)) for name in PACKAGES if util.find_spec(name)),
    ]


def describe_gpu():
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} finds no GPU that it can use. Run the kit with a Python "
            "whose CUDA build suits the driver, or give --device cpu."
        )
    # A build with no kernels for this card fails only here.
    torch.ones(1, device="cuda").sum().item()
    free, total = torch.cuda.mem_get_info()
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    return [
        ("GPU", f"{torch.cuda.get_device_name()}, the first of {torch.cuda.device_count()}"),
        ("GPU memory", f"{free / 1e9:.0f} GB free of {total / 1e9:.0f}"),
        ("Driver", subprocess.getoutput(" ".join(query)).partition("\n")[0]),
        ("CUDA", torch.version.cuda),
    ]


def main():
    rows = describe_machine()
    try:
        if missing := [name for name in PACKAGES if not util.find_spec(name)]:
            sys.exit(f"{sys.executable} lacks {', '.join(missing)}, which the kit needs.")
        rows += describe_gpu() if os.environ["KIT_DEVICE"] == "cuda" else [("GPU", "none used")]
    finally:
        note(table(["Of the host", "Value"], rows))


if __name__ == "__main__":
    main()
