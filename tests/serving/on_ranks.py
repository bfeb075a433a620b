"""`python -m tests.serving.on_ranks DATA OUT MODEL...`: one job that predicts with each model."""

import json
import sys
from pathlib import Path

from embedloom.training.launch import is_rank, launch


def work(data, out, *models):
    from embedloom import ranking
    from embedloom.ranking import serving
    from embedloom.training import ranks
    from embedloom.training.job import joined_job

    with joined_job():
        for model in models:
            serving.predict(model, data, out / f"{model.name}.parquet", keep=["user_id"])
            result = ranking.evaluate(model, str(data))
            if ranks.rank() == 0:
                (out / f"{model.name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    if not is_rank():
        sys.exit(launch(2, ["-m", __spec__.name, *sys.argv[1:]]))
    work(*map(Path, sys.argv[1:]))
