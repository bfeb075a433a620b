import embedloom as el
from tests.nn.test_counts import Model, check_steps


def test_label_counts_are_exact_on_the_gpu(device):
    model = Model().to(device)
    check_steps(model, el.optim.Adagrad(model), range(2), device=device)
