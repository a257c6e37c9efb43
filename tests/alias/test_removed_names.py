import subprocess
import sys

SCRIPT = """
from collections import Iterable, Mapping
import sys, time
assert "numpy" not in sys.modules
import fractions, inspect
import numpy as np

assert isinstance({}, Mapping) and isinstance([], Iterable) and time.clock() > 0
assert fractions.gcd(4, 6) == 2 and inspect.getargspec(lambda a, **b: 0).keywords == "b"
assert np.zeros(1, np.int).dtype == int and np.float is float and np.isnan(np.NaN)
assert np.asscalar(np.product([[2, 3]], axis=1)) == 6
pixels = np.fromstring(b"\\x01\\x02", dtype=np.uint8)
pixels += 1
assert pixels.tolist() == [2, 3] and np.fromstring("1, 2", sep=",").tolist() == [1, 2]
import mxnet
"""


def test_a_script_has_the_names_that_python_and_numpy_have_removed(tmp_path):
    (script := tmp_path / "old.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "-m", "modtrain", "run", script], check=True)
    assert b"ImportError" in subprocess.run([sys.executable, script], capture_output=True).stderr
