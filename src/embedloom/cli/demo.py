import sys
import tempfile
from pathlib import Path

from embedloom.cli.shared import AsJson, print_result


def demo(as_json: AsJson = False) -> None:
    """Train on a synthetic click log, and watch AUC rise."""
    print("This click log is synthetic: its users, items and clicks are made up.", file=sys.stderr)

    from embedloom import ranking
    from embedloom.ranking.synthetic import write_click_log

    with tempfile.TemporaryDirectory(prefix="embedloom-demo-") as name:
        train, test, out = (Path(name) / part for part in ("train.csv", "test.csv", "run"))
        write_click_log(train, rows=204_800, seed=0)
        write_click_log(test, rows=20_000, seed=1)
        result = ranking.train(str(train), str(test), out, overrides=["eval.every=100"])
    print_result(result, as_json)
    print("Next, your own log: embedloom train --train PATH --out runs/first", file=sys.stderr)
