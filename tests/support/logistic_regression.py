"""Reference implementation of multinomial logistic regression, in PyTorch."""

import torch


def fit_logistic_regression(features, classes):
    """Return the weight and bias that minimize summed cross-entropy plus ||weight||^2 / 2."""
    x, y = torch.from_numpy(features).double(), torch.tensor(classes)
    weight = torch.zeros(max(classes) + 1, x.shape[1], dtype=x.dtype, requires_grad=True)
    bias = torch.zeros(len(weight), dtype=x.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=1000, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(x @ weight.T + bias, y, reduction="sum")
        loss = loss + weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weight.detach().numpy(), bias.detach().numpy()
