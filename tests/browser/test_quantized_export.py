import numpy as np
import pytest

import tensor as T
from tensor import nn
from tests.support.devices import only_on


@only_on("cpu")
@pytest.mark.slow
def test_quantised_weights_run_in_a_page(device, page):
    T.manual_seed(0)
    model = nn.quantize(nn.Sequential(nn.Embedding(9, 600), nn.Linear(600, 70)))
    head, indices = T.quantize(T.randn((70, 5)), "int4", axis=0), np.int32([8, 0, 3, 3, 1])

    def predict(indices):
        features = model(indices).detach().requires_grad_()
        (output := features @ head).sum().backward()
        return {"output": output, "gradient": features.grad, "back": output[0] @ head.T}

    T.export(predict, indices * 0, to=page.folder)
    found = page.run(indices=indices)
    for name, expected in predict(T.asarray(indices)).items():
        np.testing.assert_allclose(found[name], expected.numpy(), rtol=0, atol=1e-4)
    np.testing.assert_array_equal(page.get("head"), head.data.numpy())
    np.testing.assert_array_equal(page.get("model.1.weight"), model[1].weight.data.numpy())
