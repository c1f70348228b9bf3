"""The chart of whole jobs."""

import math

import pytest
from matplotlib.figure import Figure

from normfuse.tools.bench import chart
from normfuse.tools.bench.results import Race, Results

SHARES = {"normfuse peak, % of stock's": 40, "compile peak, % of stock's": 90}
FULL = Race("job", {"stock": [2, 2], "normfuse": [1, 1], "compile": [4, 4]}, SHARES)
LORA = Race("job-lora-no-logits", {"stock": [4, 4], "normfuse": [3, 3]}, SHARES)


def test_each_bar_is_a_share_of_stocks(tmp_path):
    results, figure = Results({"device": "$a_CPU$"}, races=[FULL, LORA]), Figure()
    chart._jobs(results, figure)
    peaks, times = ([bar.get_width() for bar in axes.patches] for axes in figure.axes)
    assert peaks == pytest.approx([100, 100, 90, math.nan, 40, 40], nan_ok=True)
    assert times == pytest.approx([100, 100, 200, math.nan, 50, 75], nan_ok=True)
    titles = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert titles == ["full fine-tune", "LoRA, no logits"]
    chart.draw(results, tmp_path / "jobs.png")
    assert (tmp_path / "jobs.png").read_bytes().startswith(b"\x89PNG")


def test_peaks_alone_and_other_races_have_no_chart():
    races = [FULL._replace(rounds={}), FULL._replace(name="minilm-training")]
    assert not chart.can_draw(Results({}, races=races))
