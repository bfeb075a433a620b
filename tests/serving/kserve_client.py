"""Scores a CSV file with KServe's client. It runs apart, since KServe pins old libraries."""

import asyncio
import json
import sys

import numpy as np
import pandas as pd
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.utils.numpy_codec import from_np_dtype


async def main(url, path):
    client, rows = InferenceRESTClient(RESTConfig(protocol="v2")), pd.read_csv(path).fillna("")
    assert await client.is_server_live(url)
    assert await client.is_server_ready(url)
    assert await client.is_model_ready(url, "model")
    for binary in True, False:
        inputs = []
        for name in rows:
            values = np.asarray(rows[name])
            inputs.append(InferInput(name, [len(rows)], from_np_dtype(values.dtype)))
            inputs[-1].set_data_from_numpy(values, binary_data=binary)
        request = InferRequest("model", inputs, parameters={"binary_data_output": binary})
        answer = await client.infer(url, request, model_name="model")
        print(json.dumps(answer.outputs[0].as_numpy().tolist()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
