"""`sparrow train` needs `datasets`, pyarrow and math-verify only for what uses them."""

import pandas
import pytest

# A None in sys.modules makes a package neither found nor imported.
WITHOUT_THEM = """
import sys
sys.modules.update(datasets=None, pyarrow=None, math_verify=None)
from sparrowrl.__main__ import main
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--prompts", "a.csv", "--reward", "math"], "--reward math needs math_verify, which"),
        (["--prompts", "a.parquet"], "cannot read a.parquet: Parquet needs pyarrow, which"),
        (["--prompts", "."], "cannot read .: loading it needs datasets, which"),
        (["--prompts", "a"], "no such file, and as a Hugging Face data set: loading it needs data"),
        # The model is loaded after the prompts, the reward and all of the trainer's imports.
        (["--prompts", "a.csv"], "cannot load the model"),
    ],
)
def test_only_a_package_that_is_used_is_missed(python, tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    rows = pandas.DataFrame([{"prompt": "1 + 1", "answer": "2"}])
    rows.to_csv("a.csv")
    rows.to_parquet("a.parquet")
    trainer = python(WITHOUT_THEM, "train", "--hub=@url", "--model=absent", "--dir=run", *flags)
    errors = trainer.communicate(timeout=300)[1]
    assert trainer.returncode == 1
    assert complaint in errors.splitlines()[-1]
